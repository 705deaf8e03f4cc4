#!/bin/bash
# The C and Python interfaces in a debug build, with their GPU calls on the CPU simulator.
#
#     --quick   Python's tests on the CPU as well, but none that is marked slow
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh
install_python_tools

[[ $# == 0 || $* == --quick ]] || die "usage: scripts/test-interfaces.sh [--quick]"

# With these flags, all but the two libraries is what cargo test has already built.
PYO3_BUILD_EXTENSION_MODULE=1 cargo build --quiet --workspace --locked --lib \
    --features nvm-gpu-c/simulator,nvm-gpu-python/simulator
built=$(realpath "${CARGO_TARGET_DIR:-target}/debug")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r python/nvm_gpu "$scratch"
cp -r include "$scratch/nvm_gpu"
cp "$built/lib_native.so" "$scratch/nvm_gpu/_native.so"
cp "$built/libnvm_gpu_c.so" "$scratch"
/sbin/ldconfig -n "$scratch"
export PYTHONPATH=$scratch

cc -std=c99 -Wall -Wextra -Werror -Iinclude capi/tests/simulated.c -L"$scratch" -lnvm_gpu_c \
    -o "$scratch/simulated"
LD_LIBRARY_PATH=$scratch timeout 60 "$scratch/simulated"

pytest=(timeout 600 "$TOOLS/pytest" --quiet -p no:cacheprovider python/tests)
if (($# == 0)); then
    "${pytest[@]}" -k simulator
else
    # One half for each of two cores. A background job would otherwise ignore Ctrl-C.
    (trap - INT && "${pytest[@]}" -m 'not slow' -k 'not simulator' >"$scratch/log") &
    "${pytest[@]}" -m 'not slow' -k simulator || status=$?
    wait $! || status=$?
    cat "$scratch/log"
    exit "${status:-0}"
fi
