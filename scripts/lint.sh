#!/bin/bash
# Runs every linter, and installs those that are missing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=tests/guest/rig/packages.sh
source tests/guest/rig/packages.sh
install_packages clang-format shellcheck g++ libclang-dev

sources() {
    git ls-files --cached --others --exclude-standard -- "$@"
}

lint_rust() {
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --locked \
        --features nvm-gpu-fuzz/targets,nvm-gpu-c/simulator,nvm-gpu-python/simulator \
        --features nvm-gpu-tools/test-switches -- -D warnings
    # As they are shipped: without the library's internals.
    cargo clippy --package nvm-gpu-c --package nvm-gpu-python --locked -- -D warnings
}

# The others spend much of their time on downloads. A background job would otherwise ignore Ctrl-C.
(trap - INT && lint_rust) &
rust=$!
trap wait EXIT
sources '*.c' '*.h' '*.cu' '*.cuh' ':!kmod' | xargs clang-format --dry-run --Werror
sources '*.cu' ':!examples' ':!capi' |
    xargs g++ -std=c++17 -Wall -Wextra -Werror -fsyntax-only -Iinclude -xc++
sources '*.sh' .ci/run | xargs shellcheck --external-sources
scripts/lint-kmod.sh
scripts/lint-python.sh
wait "$rust"
