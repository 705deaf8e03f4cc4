#!/bin/bash
# The examples, and the C and Python interfaces, on a GPU. scripts/test-gpu.sh calls this.
#
#     --pack DIR   builds into DIR/interfaces; the Rust example must be DIR/bin/read already
#     --from DIR   runs that, with this machine's nvcc, and its Python's pytest, PyTorch and CuPy
set -euo pipefail

if [[ $# != 2 || ($1 != --pack && $1 != --from) ]]; then
    echo "usage: scripts/test-interfaces-gpu.sh --pack DIR | --from DIR" >&2
    exit 2
fi
pack=$(realpath -m "$2/interfaces")

build() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    # shellcheck source=scripts/python-tools.sh
    source scripts/python-tools.sh
    install_python_tools
    rm -rf "$pack"
    scripts/install.sh "$pack/prefix" >/dev/null
    rm "$pack/prefix/lib/libnvm-gpu.a"
    "$TOOLS/maturin" build --quiet --release --locked --out "$pack"
    git ls-files -z capi/tests examples python/tests | xargs -0 cp --parents -t "$pack"
    # shellcheck source=scripts/last-release.sh
    source scripts/last-release.sh
    unpack_released_examples "$pack/released" || true
    cp scripts/test-interfaces-gpu.sh "$pack/run.sh"
}

# adds_up PROGRAM: an example must find the sum of a file's bytes.
adds_up() {
    local wanted
    head -c 3000001 /dev/urandom >file
    wanted=$(python3 -c 'print("sum:", sum(open("file", "rb").read()))')
    [[ $(timeout 60 "$1" file) == "$wanted" ]]
}

compile() {
    nvcc -arch=native "$pack/$1" -I"$pack/prefix/include" -L"$pack/prefix/lib" -lnvm-gpu -o program
}

run() {
    local source failures=()
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    export LD_LIBRARY_PATH=$pack/prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    adds_up "$pack/../bin/read" || failures+=(examples/read.rs)
    if command -v nvcc >/dev/null; then
        for source in {,released/}examples/{read,sum}.cu; do
            [[ -e $pack/$source ]] || continue
            compile "$source" && adds_up ./program || failures+=("$source")
        done
        compile capi/tests/kernels.cu && timeout 60 ./program || failures+=(capi/tests/kernels.cu)
    else
        echo "skipped: the C interface, since nvcc is not installed"
    fi
    if python3 -c 'import pytest, safetensors' 2>/dev/null; then
        python3 -m zipfile -e "$pack"/*.whl site
        PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH} NVM_TEST_RELEASED=$pack/released \
            timeout 1500 python3 -m pytest -q -rs -p no:cacheprovider \
            -k 'not numpy and not simulator' "$pack/python/tests" || failures+=(python/tests)
    else
        echo "skipped: the Python interface, since pytest or safetensors is not installed"
    fi
    ((${#failures[@]} == 0)) || printf 'failed: %s\n' "${failures[@]}" >&2
    ((${#failures[@]} == 0))
}

if [[ $1 == --pack ]]; then build; else run; fi
