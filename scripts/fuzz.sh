#!/bin/bash
# Runs fuzz targets one after another, and installs cargo-fuzz if it is missing. The corpus grows in
# fuzz/corpus/, and an input that fails is left in fuzz/artifacts/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

usage() {
    echo "usage: scripts/fuzz.sh [SECONDS [TARGET...]]    (default: 180 s for each target)" >&2
    echo "the targets: ${all[*]}" >&2
    exit 2
}

mapfile -t all < <(basename -s .rs fuzz/fuzz_targets/*.rs)
seconds=${1:-180}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || usage
targets=("${@:2}")
((${#targets[@]})) || targets=("${all[@]}")
for target in "${targets[@]}"; do
    [[ -f fuzz/fuzz_targets/$target.rs ]] || usage
done

cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz

failed=()
for target in "${targets[@]}"; do
    # Short inputs reach little, so lengths are not held back at first.
    options=(-max_total_time="$seconds" -len_control=0 -timeout=30 -print_final_stats=1)
    [[ ! -f fuzz/$target.dict ]] || options+=(-dict="fuzz/$target.dict")
    # Sanitizers need a nightly compiler. The targets check memory themselves, and overflow checks are on.
    cargo fuzz run --sanitizer=none --codegen-units=16 --features=libfuzzer "$target" -- \
        "${options[@]}" || failed+=("$target")
done
if ((${#failed[@]})); then
    echo "failed: ${failed[*]}" >&2
    exit 1
fi
