#!/bin/bash
# Builds the module, the tools, the C library and the wheel for aarch64, and tests them in guests with
# pages of 4, 16 and 64 KiB. Its arguments go to test-guest.sh, as in --guest 'arm64k-*'.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh
# shellcheck source=tests/guest/rig/arm.sh
source tests/guest/rig/arm.sh

# The cases of tests/guest/cases/ that do not depend on x86's chipset.
CASES=(drive-{data,direct,dma-buf} kmod-{data,kill} share-{clients,export,files} tools-{data,latency})
# The guests find these here.
BUILT=$PWD/target/guest/arm

build_tests() {
    cargo test --quiet --locked --workspace --exclude nvm-gpu-python --lib --no-run \
        --message-format=json-render-diagnostics |
        jq -r 'select(.executable) | "\(.target.name) \(.executable)"' |
        while read -r name file; do ln -s "$file" "$BUILT/test-$name"; done
}

build_packages() (
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_TERM_QUIET=true
    scripts/install.sh "$BUILT/c"
    "${CROSS_COMPILE}gcc" -std=c99 -Wall -Wextra -Werror -pthread -I"$BUILT/c/include" capi/tests/calls.c \
        -L"$BUILT/c/lib" -lnvm-gpu -o "$BUILT/calls"
    "$TOOLS/maturin" build --quiet --release --target "$ARM_TARGET" --out "$BUILT"
    "$TOOLS/pip" install --quiet --no-compile --only-binary=:all: --python-version=3.11 \
        --platform=manylinux_2_{28,34,36}_aarch64 --target "$BUILT/python" "$BUILT"/*.whl
)

install_python_tools
install_packages "${GUEST_PACKAGES[@]}"
use_arm
fetch_arm_tools
rm -rf "$BUILT"
mkdir -p "$BUILT"
build_tests
build_packages
scripts/test-guest.sh --arm "$@" "${CASES[@]}" tests/guest/arm/*.sh
