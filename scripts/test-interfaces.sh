#!/bin/bash
# The GPU calls of the C and Python interfaces, on the CPU simulator. Then tests/compat: programs
# that were written against the last release, and a stripe that it stored.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh
install_python_tools

RELEASE=4726bee
CUDA=$CACHE/cuda-13.0/nvidia/cu13
STRIPE=stripe:$PWD/tests/compat/stripe/manifest.json
[[ -x $CUDA/bin/nvcc ]] || die "nvcc is missing: scripts/test.sh installs it"

# With these flags, all but the two libraries is what cargo test has already built.
PYO3_BUILD_EXTENSION_MODULE=1 cargo build --quiet --workspace --locked --lib --bins --examples \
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

# run_c SOURCE STANDARD ARGUMENT...
run_c() {
    cc -std="$2" -Wall -Wextra -Werror -Iinclude "$1" -L"$scratch" -lnvm_gpu_c -o "$scratch/program"
    LD_LIBRARY_PATH=$scratch timeout 60 "$scratch/program" "${@:3}"
}

run_c capi/tests/simulated.c c99
timeout 240 "$TOOLS/pytest" --quiet -p no:cacheprovider -k simulator python/tests

timeout 60 "$built/examples/compat" "$STRIPE"
run_c tests/compat/program.c c11 "$STRIPE"
NVM_TEST_SIMULATOR=1 timeout 60 "$TOOLS/python" tests/compat/program.py "$STRIPE"
"$CUDA/bin/nvcc" -Werror=all-warnings -Iinclude -c tests/compat/program.cu -o "$scratch/program"
"$TOOLS/python" tests/compat/tools.py "$built" >"$scratch/tools.txt"
if grep -vxFf "$scratch/tools.txt" tests/compat/tools.txt; then
    die "the tools have lost these flags, keys or exit codes"
fi
if command -v cargo-semver-checks >/dev/null; then
    cargo semver-checks --package nvm-gpu --default-features --release-type minor \
        --baseline-rev "$RELEASE"
else
    echo "skipped: cargo-semver-checks, which is not installed"
fi
echo "the programs of $RELEASE still work"
