# shellcheck shell=bash
# Commands of a program's own, from the CPU and from a kernel, do what nvme-cli's do.
# guests: 6.12-noiommu

# send HOW FILE OPCODE NSID CDW10 CDW11 CDW12: prints the status.
send() {
    guest-command "$NODE" "$@"
}

# Fills the first 256 KiB of the drive through Linux.
prepare() {
    give_to_linux "$DRIVE_PLAIN"
    dd if=original of="$DISK" bs=256K oflag=direct status=none
}

load_modules
use_peer_bar
head -c 256K /dev/urandom >original
dd if=original of=same bs=512 skip=8 count=40 status=none
head -c 20K /dev/urandom >other
: >nothing
# One range: 128 blocks from block 256.
printf '\0\0\0\0\x80\0\0\0\0\1\0\0\0\0\0\0' >range

prepare
nvme get-log "$DISK" --log-id=5 --log-len=4096 --raw-binary >log-by-linux
nvme compare "$DISK" --start-block=8 --block-count=39 --data-size=20480 --data=same
expect_failure 0x285 nvme compare "$DISK" --start-block=8 --block-count=39 --data-size=20480 --data=other
nvme write-zeroes "$DISK" --start-block=100 --block-count=20
nvme dsm "$DISK" --ad --slbs=256 --blocks=128
dd if="$DISK" of=by-linux bs=256K count=1 iflag=direct status=none
cmp -n $((21 * 512)) -i $((100 * 512)):0 by-linux /dev/zero
cmp -n $((128 * 512)) -i $((256 * 512)):0 by-linux /dev/zero

for how in io kernel; do
    prepare
    give_to_libnvm "$DRIVE_PLAIN"
    expect 0x0 send "$how" same 0x05 1 8 0 39
    expect 0x285 send "$how" other 0x05 1 8 0 39
    expect 0x0 send "$how" nothing 0x08 1 100 0 20
    expect 0x0 send "$how" range 0x09 1 0 4 0
    give_to_linux "$DRIVE_PLAIN"
    dd if="$DISK" bs=256K count=1 iflag=direct status=none | cmp - by-linux
done

give_to_libnvm "$DRIVE_PLAIN"
head -c 4096 /dev/urandom >log
expect 0x0 send admin log 0x02 0xffffffff 0x03ff0005 0 0
cmp log log-by-linux
expect_no_pins
