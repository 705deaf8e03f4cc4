# shellcheck shell=bash
# Guests with Arm CPUs. They cannot run the host's programs, so they have a root of their own.

ARM_TARGET=aarch64-unknown-linux-gnu
ARM_SYSTEM_PACKAGES=(base-passwd bash busybox-static coreutils dash diffutils dmsetup e2fsprogs fdisk findutils
    fio grep jq kmod libc-bin libstdc++6 mawk mount nvme-cli pciutils procps python3 sed util-linux
    xfsprogs)

fill_arm_system() {
    local system=$1/root
    timeout 1800 mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu \
        --include="${ARM_SYSTEM_PACKAGES[*]}" bookworm "$system" "deb $(debian_mirror) bookworm main" ||
        die "cannot unpack Debian for arm64"
    # The packages' scripts cannot run here, and these are what they would have made.
    cp "$system/usr/share/base-passwd/passwd.master" "$system/etc/passwd"
    cp "$system/usr/share/base-passwd/group.master" "$system/etc/group"
    ln -s mawk "$system/usr/bin/awk"
    mkdir -p "$system"/{dev,proc,run,sys,tmp,var/tmp}
}

# Builds Debian's source with 64 KiB pages, and lays it out as fill_kernel does a package.
fill_64k_kernel() {
    local dir=$1 tree=$1/usr/src/linux-common
    install_packages bc bison flex
    unpack linux-source-6.12 "$dir"
    mkdir "$tree"
    tar -xC "$tree" --strip-components=1 -f "$dir/usr/src/linux-source-6.12.tar.xz"
    rm "$dir"/usr/src/*.xz
    make -sC "$tree" allnoconfig KCONFIG_ALLCONFIG="$ROOT/tests/guest/rig/arm64k.config"
    timeout 3600 make -sC "$tree" -j"$(nproc)" Image modules
    PATH=$PATH:/sbin make -sC "$tree" modules_install INSTALL_MOD_PATH="$dir"
    ln -s "$tree" "$dir/build"
    ln -s build/arch/arm64/boot/Image "$dir/vmlinuz"
    cp "$tree/include/config/kernel.release" "$dir/release"
}

# From here on, all is built for Arm, and guests are Arm machines.
# shellcheck disable=SC2034 # The rig's other files use these.
use_arm() {
    GUEST_ARCH=arm64
    SYSTEM=$CACHE/debian-arm64/root
    export ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu- CARGO_BUILD_TARGET=$ARM_TARGET
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
}

fetch_arm_tools() {
    [[ -d $(rustc --print target-libdir --target "$ARM_TARGET") ]] ||
        die "Rust cannot build for Arm; run: rustup target add $ARM_TARGET"
    install_packages g++-aarch64-linux-gnu qemu-system-arm mmdebstrap
    cached debian-arm64 fill_arm_system
}
