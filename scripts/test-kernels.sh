#!/bin/bash
# Builds the module, with warnings as errors, for the oldest and newest kernels that Debian offers.
# Each gets a root of its own suite, with the compiler that built it. It needs root.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

# shellcheck source=tests/guest/rig/packages.sh
source "$ROOT/tests/guest/rig/packages.sh"
# shellcheck source=tests/guest/rig/build.sh
source "$ROOT/tests/guest/rig/build.sh"

# fill_root DIR SUITE: SUITE may be a suite's backports.
fill_root() {
    local dir=$1 suite=$2 base=${2%-backports} mirror sources
    mirror=$(debian_mirror)
    sources=("deb $mirror $base main")
    [[ $suite == "$base" ]] || sources+=("deb $mirror $suite main")
    timeout 1800 mmdebstrap --quiet --variant=essential --include="gcc,make,linux-headers-amd64/$suite" \
        --aptopt="APT::Default-Release \"$suite\"" "$base" "$dir/root" \
        "${sources[@]}" || die "cannot install Debian $suite"
}

((EUID == 0)) || die "this needs root, for chroot"
(($#)) || set -- bullseye trixie-backports
install_packages mmdebstrap
fetch_nvidia_source
for suite; do
    cached "debian-$suite" fill_root "$suite"
    root=$CACHE/debian-$suite/root
    kernel=$(cd "$root" && echo usr/src/linux-headers-*-amd64)
    for no_gpu in 0 1; do
        rm -rf "$root/build"
        copy_module_sources "$root/build"
        cp "$CACHE/nvidia-source/nvidia/nv-p2p.h" "$root/build"
        # modpost warns without failing, so any output is a failure.
        findings=$(timeout 600 unshare --mount-proc="$root/proc" chroot "$root" make -s -j"$(nproc)" \
            -C /build/kmod KDIR="/$kernel" NV_P2P_DIR=/build NO_GPU=$no_gpu KCFLAGS=-Werror \
            CONFIG_DEBUG_INFO_BTF_MODULES= 2>&1) || findings+=$'\nthe build failed'
        [[ -z $findings ]] || die "${kernel##*/}: $findings"
    done
    echo "ok: ${kernel##*/linux-headers-}, with and without GPU support"
done
