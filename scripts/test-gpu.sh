#!/bin/bash
# Runs the tests that need a GPU. For a machine without cargo or QEMU, pack them elsewhere first.
set -euo pipefail
shopt -s extglob

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
# What automake and others take to mean "skipped".
SKIPPED=77

usage() {
    cat <<EOF
usage: scripts/test-gpu.sh [PART]             build, and run here
       scripts/test-gpu.sh --pack DIR         build into DIR, with a copy of QEMU
       scripts/test-gpu.sh --from DIR [PART]  run what was packed

PART is library, tools, interfaces, memcheck or synccheck. The default is all five.
Any other word picks the Rust tests whose names contain it. Without a GPU the status is $SKIPPED.
EOF
}

die() {
    echo "error: $*" >&2
    exit 1
}

# build DIR: the tools in DIR/bin, and the test programs in DIR/tests.
build() {
    local program name
    rm -rf "${1:?}/bin" "$1/tests"
    mkdir -p "$1/bin" "$1/tests"
    cargo test --manifest-path "$ROOT/Cargo.toml" --workspace --locked --no-run \
        --message-format=json-render-diagnostics >"$1/artifacts"
    while read -r program; do
        name=$(basename "$program")
        if [[ $program != */deps/* ]]; then
            strip -o "$1/bin/$name" "$program"
        elif [[ $("$program" --list --ignored) == *gpu::* ]]; then
            strip -o "$1/tests/${name%-*}" "$program"
        fi
    done < <(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$1/artifacts")
    rm "$1/artifacts"
    "$ROOT/scripts/test-interfaces-gpu.sh" --pack "$1"
}

# pack_qemu FILE: QEMU, with the firmware it loads and its libraries other than libc's own.
pack_qemu() {
    local qemu stage
    qemu=$(command -v qemu-system-x86_64) || die "QEMU is missing; scripts/test.sh installs it"
    stage=$(mktemp -d)
    cp "$qemu" "$stage/qemu"
    ldd "$qemu" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|dl|rt|pthread|resolv)\.so/ { print $3 }' |
        xargs cp -L -t "$stage"
    find -L /usr/lib/*/qemu /usr/share/{qemu,seabios} \
        \( -name accel-tcg-x86_64.so -o -name bios-256k.bin -o -name kvmvapic.bin \) \
        -exec cp -fL -t "$stage" {} +
    cat >"$stage/run" <<'EOF'
#!/bin/sh
here=$(dirname "$0")
LD_LIBRARY_PATH=$here QEMU_MODULE_DIR=$here exec "$here/qemu" -L "$here" "$@"
EOF
    chmod +x "$stage/run"
    tar -czf "$1" -C "$stage" .
    rm -r "$stage"
}

# check COMMAND...
check() {
    timeout 1800 "$@" || failures+=("$*")
}

# sanitize DIR TOOL: the staged path under a tool of compute-sanitizer. emu-gpu cannot run there.
sanitize() {
    local sanitizer=(compute-sanitizer --tool "$2" --error-exitcode 1)
    local bench=("$1/bin/nvm-cuda-bench" --gpu=0 --path=staged --verify --timeout=60s)
    if ! command -v compute-sanitizer >/dev/null; then
        echo "skipped: $2, since compute-sanitizer is not installed"
        return
    fi
    head -c 3000001 /dev/urandom >"$scratch/file"
    check "${sanitizer[@]}" "${bench[@]}" --ctrl="$scratch/file" --threads=100 --pages=3 \
        --double-buffer --stats --output="$scratch/copy"
    check cmp "$scratch/file" "$scratch/copy"
    check "${sanitizer[@]}" "${bench[@]}" --ctrl=emu:mqes=8,mdts=8K,reorder=1 --threads=70 \
        --pages=5 --chunks=4 --inflight=3 --rw=mixed
    check "${sanitizer[@]}" "$1/tests/nvm_gpu_tests" --ignored --exact \
        device_queue::gpu::random_scripts_on_a_file device_queue::gpu::relayed_doorbells \
        --test-threads=1
}

# check_rust FILTER PROGRAM...
check_rust() {
    local program
    # One at a time: while emu-gpu's kernel is resident, another thread's free would wait for it.
    for program in "${@:2}"; do
        check "$program" --ignored --test-threads=1 --show-output "$1"
    done
}

# run DIR [PART]
run() {
    local part failures=()
    [[ -d $1/tests ]] || die "$1 holds no packed tests"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # Each emu-gpu of a stripe needs a connection.
    export NVM_TEST_BIN=$1/bin CUDA_DEVICE_MAX_CONNECTIONS=32
    if [[ -f $1/qemu.tar.gz ]]; then
        tar -xzf "$1/qemu.tar.gz" -C "$scratch"
        export NVM_TEST_QEMU=$scratch/run
    fi
    # One after another, the tests' kernels would take longer to compile than the tests do to run.
    case ${2:-library} in
        library | tools) check_rust compilers::gpu:: "$1/tests/nvm_gpu_tests" ;;
    esac
    for part in ${2:-library tools interfaces memcheck synccheck}; do
        case $part in
            library) check_rust gpu:: "$1/tests/nvm_gpu_tests" ;;
            tools) check_rust gpu:: "$1"/tests/!(nvm_gpu_tests) ;;
            interfaces) check "$1/interfaces/run.sh" --from "$1" ;;
            memcheck | synccheck) sanitize "$1" "$part" ;;
            *) check_rust "$part" "$1"/tests/* ;;
        esac
        echo "$part has ended, at $SECONDS s"
    done
    ((${#failures[@]} == 0)) || die "$(printf '\nfailed: %s' "${failures[@]}")"
    echo "the GPU tests passed"
}

need_gpu() {
    nvidia-smi --list-gpus 2>/dev/null && return
    echo "skipped: there is no GPU"
    exit "$SKIPPED"
}

case ${1:-}/$# in
    --pack/2)
        build "$2"
        pack_qemu "$2/qemu.tar.gz"
        ;;
    --from/[23])
        need_gpu
        run "$(realpath "$2")" "${3:-}"
        ;;
    -h/1 | --help/1) usage ;;
    -*/* | */[2-9]) usage >&2 && exit 2 ;;
    *)
        need_gpu
        build "$ROOT/target/gpu-tests"
        run "$ROOT/target/gpu-tests" "${1:-}"
        ;;
esac
