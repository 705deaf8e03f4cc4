# shellcheck shell=bash
# What a guest runs: the modules, the test program and an initramfs. Needs ROOT and CACHE.

# copy_module_sources DIR: kbuild writes beside its sources, so each build works on a copy.
copy_module_sources() {
    mkdir -p "$1"
    tar -c -C "$ROOT" --exclude-from="$ROOT/kmod/.gitignore" kmod include/nvm/ioctl.h |
        tar -x -C "$1"
}

# Of NVIDIA's 167 probes of the kernel, those that nv-p2p.c, nv-dma.c, nv-dmabuf.c and their headers depend on.
NVIDIA_PROBES='dma_(attr_macros|direct_map_resource|map_page_attrs|map_resource|ops)|get_dma_ops|phys_to_dma'
NVIDIA_PROBES+='|(get|pin)_user_pages(_remote)?|get_num_physpages|ktime_get_(raw|real)_ts64|list_is_first'
NVIDIA_PROBES+='|mm_has_mmap_lock|pci_bus_address|proc_ops|set_memory_uc|timer_setup|timespec64|vm_fault_t'
NVIDIA_PROBES+='|vm_area_struct_has_const_vm_flags|vm_fault_has_address|vmf_insert_pfn_prot|is_export_.*'
NVIDIA_PROBES+='|dma_buf_.*'

# NVIDIA's own build probes the kernel, and writes what it finds to conftest/.
fill_nvidia_build() {
    local dir=$1 build=$CACHE/linux-$2/build
    cp -r "$CACHE"/nvidia-source/{Kbuild,Makefile,conftest.sh,common,nvidia} "$dir"
    sed -Ei "/COMPILE_TESTS/{/= ($NVIDIA_PROBES)\$/!d}" "$dir/nvidia/nvidia.Kbuild"
    sed -Ei '/^ (drm|soc|sound|linux\/platform)\/.*\\$/d' "$dir/Kbuild"
    timeout 600 make -s -j"$(nproc)" -C "$build" M="$dir" ARCH="${ARCH:-x86_64}" NV_KERNEL_MODULES=nvidia \
        NV_KERNEL_SOURCES="$(echo "$CACHE/linux-$2"/usr/src/*-common)" NV_KERNEL_OUTPUT="$build" \
        NV_SPECTRE_V2=0 nvidia/nv-p2p.o >"$dir/log" 2>&1 || die "cannot configure $dir; see its log"
}

# fetch_build_trees SERIES: that kernel, and NVIDIA's source, configured for it.
fetch_build_trees() {
    fetch_kernel "$1"
    fetch_nvidia_source
    cached "nvidia-build-$(<"$CACHE/linux-$1/release")" fill_nvidia_build "$1"
}

# kernel_make SERIES DIR [MAKE ARGUMENT...]
kernel_make() {
    local series=$1 dir=$2
    shift 2
    timeout 600 make -s -j"$(nproc)" -C "$dir" KDIR="$CACHE/linux-$series/build" \
        NV_P2P_DIR="$CACHE/nvidia-source/nvidia" \
        NV_SOURCE="$CACHE/nvidia-build-$(<"$CACHE/linux-$series/release")" CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-Werror "$@"
}

# build_modules SERIES DIR: both modules, and a variant of each. Skipped if nothing has changed.
build_modules() {
    local series=$1 dir=$2 stamp
    stamp=$(cd "$ROOT" && find kmod include/nvm/ioctl.h "${BASH_SOURCE[0]}" \
        "$CACHE/linux-$series/release" "$CACHE/nvidia-source/nvidia/nv-p2p.c" -type f -print0 |
        sort -z | xargs -0 sha256sum | sha256sum)
    [[ ! -e $dir/stamp || $(<"$dir/stamp") != "$stamp" ]] || return 0

    echo "building the modules for $(<"$CACHE/linux-$series/release")"
    rm -rf "$dir"
    copy_module_sources "$dir"
    kernel_make "$series" "$dir/kmod" NO_GPU=1
    cp "$dir/kmod/libnvm.ko" "$dir/libnvm-no-gpu.ko"
    kernel_make "$series" "$dir/kmod"
    kernel_make "$series" "$dir/kmod/test" NO_PERSISTENT=1
    cp "$dir/kmod/test/nv_p2p_mock.ko" "$dir/nv_p2p_mock-no-persistent.ko"
    kernel_make "$series" "$dir/kmod/test"
    echo "$stamp" >"$dir/stamp"
}

# build_kmod_check FILE
build_kmod_check() {
    timeout 120 "${CROSS_COMPILE:-}gcc" -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread \
        -I"$ROOT/include" -o "$1" "$ROOT"/tests/guest/kmod-check/*.c
}

# build_tools PROFILE: the dev profile is optimised, and keeps its assertions and overflow checks.
# Naming the workspace gives the features that the tests were built with, and so saves a build.
build_tools() {
    (cd "$ROOT" && cargo build --quiet --profile "$1" --workspace --bins --example 'guest-*' \
        --features nvm-gpu-tools/test-switches)
}

# build_initramfs SERIES DIR: packs DIR, with enough added to mount the host's root, as DIR.cpio.
build_initramfs() {
    local kernel=$CACHE/linux-$1 dir=$2 module name
    mkdir -p "$dir"/{bin,sbin,dev,host,modules}
    cp "${SYSTEM:-}/bin/busybox" "$dir/bin/"
    install -m 755 "$ROOT/tests/guest/rig/init.sh" "$dir/init"

    /sbin/modprobe -C /dev/null -d "$kernel" -S "$(<"$kernel/release")" --show-depends \
        -a virtio_pci 9pnet_virtio 9p | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            name=$(basename "$module" .xz)
            xz -dcf "$module" >"$dir/modules/$name"
            echo "$name"
        done >"$dir/modules/order"
    (cd "$dir" && find . | /bin/busybox cpio -o -H newc 2>/dev/null) >"$dir.cpio"
}
