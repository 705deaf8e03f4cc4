#!/bin/bash
# Searches a Kronecker graph with the bfs example's kernel, and compares the levels with SciPy's.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh

SCIPY=scipy==1.17.1

case $#/${1:-} in
    0/) scale=12 search=(debug/nvm-gpu-bench search --gpu=cpu) ;;
    1/--gpu) scale=23 search=(debug/examples/bfs) ;;
    *) die "usage: scripts/test-search.sh [--gpu]; without the flag, a small graph on the CPU simulator" ;;
esac

install_python_tools
if [[ ! -e $CACHE/$SCIPY/complete ]]; then
    timeout 900 "$TOOLS/pip" install --quiet --disable-pip-version-check --no-compile --no-deps \
        --upgrade --target "$CACHE/$SCIPY" "$SCIPY" || die "cannot install $SCIPY"
    touch "$CACHE/$SCIPY/complete"
fi
check() {
    PYTHONPATH=$CACHE/$SCIPY "$TOOLS/python" examples/bfs/check.py "$scratch/graph" "$scratch/levels"
}

# With these flags it is what cargo test has already built.
cargo build --quiet --workspace --locked --bins --examples
target=${CARGO_TARGET_DIR:-target}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$target/debug/examples/kronecker" "$scratch/graph" "$scale"
timeout 120 "$target/${search[0]}" "${search[@]:1}" "$scratch/graph" "$scratch/levels"
check

# The comparison must be able to fail.
printf '\x63' | dd of="$scratch/levels" bs=1 seek=400 conv=notrunc status=none
[[ $(check 2>&1) == "1 of "* ]] || die "a wrong level was not noticed"
