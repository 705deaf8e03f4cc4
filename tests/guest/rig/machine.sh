# shellcheck shell=bash
# The guests' hardware. lib.sh names the devices for the cases.

# add_disk DIR NAME [DRIVE OPTIONS]
add_disk() {
    truncate -s 64M "$1/$2.img"
    QEMU+=(-drive "id=$2,file=$1/$2.img,format=raw,if=none,cache=unsafe${3:+,$3}")
}

# add_drive DIR NAME CONTROLLER-OPTIONS [DRIVE OPTIONS]: a controller with one namespace.
add_drive() {
    add_disk "$1" "$2" "${4:-}"
    QEMU+=(-device "nvme,serial=$2,drive=$2,$3")
}

# add_faulty_drive DIR: namespace 1 has two bad blocks, and two whose first read fails. Namespace 2 reads
# 256 KiB a second.
add_faulty_drive() {
    local dir=$1 rule='[inject-error]\nevent = "%s_aio"\niotype = "%s"\nerrno = "5"\nsector = "%d"\n'
    # shellcheck disable=SC2059 # It is a format, used once for each block.
    printf "$rule" read read 40000 write write 50000 >"$dir/bad-blocks.conf"
    # shellcheck disable=SC2059 # The format is above.
    printf "${rule}once = \"on\"\n" read read 100000 read read 110000 >>"$dir/bad-blocks.conf"
    truncate -s 64M "$dir/bad.img"
    QEMU+=(-drive "id=bad,file=blkdebug:$dir/bad-blocks.conf:$dir/bad.img,format=raw,if=none,cache=unsafe")
    add_disk "$dir" stalling throttling.bps-read=262144
    QEMU+=(-device "nvme,id=faulty,serial=faulty,addr=0d.0")
    QEMU+=(-device "nvme-ns,bus=faulty,drive=bad,nsid=1")
    QEMU+=(-device "nvme-ns,bus=faulty,drive=stalling,nsid=2")
}

# add_drives DIR SERIES
add_drives() {
    local dir=$1 nsid small_mdts=3 blocks_4k=logical_block_size=4096,physical_block_size=4096
    # Linux refuses a drive whose largest transfer is less than a page.
    [[ $2 != arm64k ]] || small_mdts=4
    add_drive "$dir" plain addr=04.0 discard=unmap
    add_drive "$dir" blocks4k "addr=05.0,$blocks_4k"
    add_drive "$dir" small "addr=06.0,mdts=$small_mdts,max_ioqpairs=2"
    add_drive "$dir" wide addr=08.0,max_ioqpairs=128,msix_qsize=129 discard=unmap
    add_drive "$dir" slow addr=09.0 throttling.iops-total=200
    add_faulty_drive "$dir"

    QEMU+=(-device "nvme,id=sparse,serial=sparse,addr=07.0")
    for nsid in 2 5 7; do add_disk "$dir" "sparse$nsid"; done
    QEMU+=(-device "nvme-ns,bus=sparse,drive=sparse2,nsid=2")
    QEMU+=(-device "nvme-ns,bus=sparse,drive=sparse5,nsid=5,$blocks_4k")
    QEMU+=(-device "nvme-ns,bus=sparse,drive=sparse7,nsid=7")

    QEMU+=(-device "pcie-root-port,id=bay,slot=1,addr=0a.0")
    add_drive "$dir" hotplug bus=bay
}

add_shared_memory() {
    local dir=$1
    QEMU+=(-object "memory-backend-ram,id=gpu,size=256M" -device "ivshmem-plain,memdev=gpu,addr=0b.0")

    # Registers that stay ready for ever: CAP.TO is 500 ms, and CSTS.RDY is set.
    truncate -s 16K "$dir/decoy.img"
    printf '\1' | dd of="$dir/decoy.img" bs=1 seek=3 conv=notrunc status=none
    printf '\1' | dd of="$dir/decoy.img" bs=1 seek=$((0x1c)) conv=notrunc status=none
    QEMU+=(-object "memory-backend-file,id=decoy,size=16K,mem-path=$dir/decoy.img")
    QEMU+=(-device "ivshmem-plain,memdev=decoy,addr=0c.0")
}

# choose_amd64 IOMMU DIR: starts QEMU's command line, and the kernel's.
choose_amd64() {
    QEMU=(qemu-system-x86_64 -machine q35 -cpu max -serial "file:$2/console.log" -serial stdio
        -serial "file:$2/pulse")
    # With native hot-plug, the guest can cut the power of its own slot.
    QEMU+=(-global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off)
    [[ $1 == off ]] || QEMU+=(-device "intel-iommu,intremap=on")
    # Linux would otherwise take the HPET, and each reading of that is a slow trip through QEMU.
    KERNEL_ARGUMENTS="console=ttyS0 no_timer_check tsc=reliable intel_iommu=$1"
}

# choose_arm64 IOMMU DIR: the board has one serial port, so the other two are on a card.
choose_arm64() {
    local board=virt,gic-version=3
    [[ $1 == off ]] || board+=,iommu=smmuv3
    QEMU=(qemu-system-aarch64 -machine "$board" -cpu neoverse-n1 -serial "file:$2/console.log"
        -chardev "stdio,id=output" -chardev "file,id=pulse,path=$2/pulse"
        -device "pci-serial-2x,chardev1=output,chardev2=pulse,addr=02.0")
    # The tests of files need more room than a drive has.
    truncate -s 4G "$2/scratch.img"
    QEMU+=(-drive "id=scratch,file=$2/scratch.img,format=raw,if=none,cache=unsafe")
    QEMU+=(-device "virtio-blk-pci,drive=scratch,addr=01.0")
    # On one bus, the drives' registers would otherwise share pages of 64 KiB.
    KERNEL_ARGUMENTS="console=ttyAMA0 pci=resource_alignment=pci:1b36:0010"
}

# boot SERIES IOMMU DIR SECONDS: runs DIR/initramfs.cpio until it powers off. The kernel writes to
# DIR/console.log, the guest's second serial port to stdout, and its third to DIR/pulse.
boot() {
    local series=$1 iommu=$2 dir=$3 seconds=$4
    "choose_$GUEST_ARCH" "$iommu" "$dir"
    KERNEL_ARGUMENTS+=" loglevel=5 panic=-1 oops=panic mitigations=off"
    QEMU+=(-accel tcg -smp 2 -m 6G -nodefaults -nic none -display none -no-reboot -monitor "pipe:$dir/monitor")
    mkfifo "$dir/monitor.in"
    touch "$dir"/{monitor.out,pulse}
    QEMU+=(-fsdev "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap")
    QEMU+=(-device "virtio-9p-pci,fsdev=host,mount_tag=host,addr=03.0")
    add_drives "$dir" "$series"
    add_shared_memory "$dir"

    timeout --foreground -k 5 "$seconds" "${QEMU[@]}" -kernel "$CACHE/linux-$series/vmlinuz" \
        -initrd "$dir/initramfs.cpio" -append "$KERNEL_ARGUMENTS" \
        </dev/null 2>"$dir/qemu.log" &
    watch_pulse "$dir" $!
}
