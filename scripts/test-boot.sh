#!/bin/bash
# Follows docs/sharing.md in a guest with systemd, udev and DKMS, and boots that again: with the drive,
# and without. It needs root, and Debian 12 on x86-64.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
WORK=$ROOT/target/guest/boot
TARGET=$(cd "$ROOT" && realpath -m "${CARGO_TARGET_DIR:-target}")
BOOT_SECONDS=1500

# shellcheck source=tests/guest/rig/packages.sh
source "$ROOT/tests/guest/rig/packages.sh"
# shellcheck source=tests/guest/rig/build.sh
source "$ROOT/tests/guest/rig/build.sh"

fill_system() {
    local packages=(systemd-sysv udev dbus kmod sudo dkms e2fsprogs fdisk jq linux-{image,headers}-"$release")
    timeout 1800 mmdebstrap --quiet --include="${packages[*]}" --variant=minbase bookworm "$1/root" \
        "$CACHE/apt/sources.list" || die "cannot install Debian"
}

# The guest's root disk has that system, with the checkout in /checkout and a unit that runs one stage.
make_disks() {
    local root=$WORK/root
    rm -rf "$WORK"
    mkdir "$WORK"
    cp -al "$system" "$root"
    mkdir -p "$root/checkout/target/release"
    copy_module_sources "$root/checkout"
    cp -r "$ROOT"/{docs,scripts,tests} "$modules/kmod/test/nv_p2p_mock.ko" "$root/checkout"
    cp "$TARGET/debug/nvm-ctl" "$root/checkout/target/release"
    cp "$TARGET/debug/nvm-cuda-bench" "$root/usr/local/bin"
    cp "$ROOT"/tests/guest/boot/*.service "$root/etc/systemd/system"
    /sbin/mke2fs -qF -t ext4 -d "$root" "$WORK/root.img" 4G >/dev/null
    rm -r "$root"
    truncate -s 2G "$WORK/drive.img"
}

# boot STAGE: a function of tests/guest/boot/stages.sh.
boot() {
    local stage=$1 console=$WORK/$1.log
    local qemu=(qemu-system-x86_64 -machine q35 -accel tcg -cpu max -smp 2 -m 1G -nodefaults -nic none
        -display none -no-reboot -serial "file:$console" -serial stdio
        -drive "id=root,file=$WORK/root.img,format=raw,if=none,cache=unsafe" -device "virtio-blk-pci,drive=root"
        -object "memory-backend-ram,id=gpu,size=256M" -device "ivshmem-plain,memdev=gpu,addr=0b.0"
        # These put the drive at 0000:05:00.0, as in the docs.
        -device "pxb-pcie,id=bridge,bus_nr=4" -device "pcie-root-port,id=bay,bus=bridge")
    if [[ $stage != without_the_drive ]]; then
        qemu+=(-drive "id=data,file=$WORK/drive.img,format=raw,if=none,cache=unsafe")
        qemu+=(-device "nvme,serial=data,drive=data,bus=bay")
    fi
    local arguments="root=/dev/vda rw console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check"
    timeout --foreground "$BOOT_SECONDS" "${qemu[@]}" -kernel "$system/boot/vmlinuz-$release" \
        -initrd "$system/boot/initrd.img-$release" \
        -append "$arguments tsc=reliable systemd.hostname=localhost systemd.wants=stage@$stage.service" </dev/null |
        tee "$WORK/$stage.out"
    grep -q "^ok $stage" "$WORK/$stage.out" || die "$stage failed; see $console"
    if grep -aEf "$ROOT/tests/guest/rig/kernel-faults.txt" -e 'ordering cycle|Failed unmounting' "$console"; then
        die "the kernel or systemd logged a fault; see $console"
    fi
}

((EUID == 0)) || die "this needs root, to install a system"
install_packages "${GUEST_PACKAGES[@]}" mmdebstrap
build_tools dev
fetch_build_trees 6.12
release=$(<"$CACHE/linux-6.12/release")
modules=$ROOT/target/guest/modules-6.12
build_modules 6.12 "$modules"
cached "systemd-$release" fill_system
system=$CACHE/systemd-$release/root
make_disks
for stage in follow_the_docs after_a_reboot without_the_drive; do boot "$stage"; done
rm "$WORK"/*.img
