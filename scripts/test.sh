#!/bin/bash
# Installs what the tests need, and runs all that need no GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh

usage() {
    cat <<EOF
usage: scripts/test.sh [--quick | --no-guests | --release]

  --quick       unit tests, the public API and Python's tests, on a debug build
  --no-guests   all but the tests in QEMU guests
  --release     all, and also installs from a git URL and the tests of the guests' rig
EOF
}

quick() {
    if command -v apt-get >/dev/null; then install_packages g++ libclang-dev python3-venv; fi
    cargo test --workspace --locked --lib --quiet -- ::tests:: api:: layers::
    scripts/test-interfaces.sh --quick
}

guests=1
release=()
case "$*" in
    '') ;;
    --quick)
        quick
        exit
        ;;
    --no-guests) guests=0 ;;
    --release) release=(--release) ;;
    *)
        usage >&2
        exit 2
        ;;
esac

# unpack_wheels NAME REQUIREMENT...: into $CACHE/NAME, once.
unpack_wheels() {
    local dir=$CACHE/$1
    shift
    [[ ! -e $dir/complete ]] || return 0
    echo "fetching $*"
    rm -rf "$dir"
    timeout 900 python3 -m pip install --quiet --no-deps --no-compile --target "$dir" "$@" ||
        die "cannot install $*"
    touch "$dir/complete"
}

packages=(g++ libclang-dev qemu-system-x86 util-linux valgrind fio e2fsprogs fdisk man-db fish zsh cmake
    make pkg-config python3-pip python3-venv)
((!guests)) || packages+=("${GUEST_PACKAGES[@]}")
fold -sw 100 <<EOF
On two cores this takes about $((guests ? 30 : 20)) minutes the first time.
With apt, and sudo if need be, it installs those of these that are missing: \
$(printf '%s\n' "${packages[@]}" | sort -u | xargs).
Into $CACHE it downloads NVIDIA's compilers, PyTorch and Python tools, and for the guests two of Debian's kernels and \
NVIDIA's driver source: about 7 GB in all.
EOF
if command -v apt-get >/dev/null; then
    install_packages "${packages[@]}"
else
    echo "no apt here: install a C++ compiler, libclang, qemu-system-x86_64, pip, valgrind, fio,"
    echo "mkfs.ext4, sfdisk, man, fish and zsh yourself"
fi
# The oldest NVRTC that we support, which also reaches sm_70, and the CUDA 13 compilers.
unpack_wheels cuda-12.0 nvidia-cuda-nvrtc-cu12==12.0.140
unpack_wheels cuda-13.0 nvidia-{cuda-nvrtc,cuda-nvcc,cuda-crt,nvvm}==13.0.88 \
    'nvidia-cuda-'{runtime,cccl}'==13.0.*'
unpack_wheels nvdisasm 'nvidia-cuda-nvdisasm==13.*'

cargo test --workspace --locked --no-fail-fast
# These are ignored above, since not every machine can run them.
for need in mounts loop_devices dirty_pages; do
    ignored=(cargo test --workspace --locked --tests --quiet -- --ignored)
    if "${ignored[@]}" "::has_$need" &>/dev/null; then
        "${ignored[@]}" "::with_${need}_"
    else
        echo "skipped: the tests named with_${need}_*, which this machine cannot run"
    fi
done

# Much of what follows uses one core, so the install test runs beside it. A background job would
# otherwise ignore Ctrl-C.
install_python_tools
(trap - INT && scripts/test-install.sh "${release[@]}" 2>&1 | sed -u 's/^/[install] /') &
install_test=$!
trap wait EXIT
scripts/queue-cost.sh
scripts/test-search.sh
scripts/test-interfaces.sh
if ((!guests)); then
    echo "skipped: the guest tests"
elif ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then
    echo "skipped: the guest tests, which need Debian 12"
    guests=0
fi
((!guests || !${#release[@]})) || scripts/test-rig.sh
wait "$install_test"
((!guests)) || scripts/test-guest.sh
