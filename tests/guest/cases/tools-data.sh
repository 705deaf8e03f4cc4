# shellcheck shell=bash
# write, read, fill and verify beside Linux's driver, and what they refuse to overwrite.
# guests: 6.1-noiommu 6.12-iommu

# first_bytes DISK FILE: its first 2 MiB, from the drive itself.
first_bytes() {
    dd if="$1" of="$2" bs=2M count=1 iflag=direct status=none
}

# refused DRIVE: no tool writes to it without --force.
refused() {
    local why="holds data: block [0-9]+ is neither zeros nor the test pattern.*--force"
    expect_failure "$why" nvm-ctl write --ctrl="$1" --input=data --offset=32M
    expect_failure "$why" nvm-ctl fill --ctrl="$1" --length=1M
    expect_failure "$why" nvm-latency-bench --ctrl="$1" --write --iterations=1
}

insmod "$LIBNVM_KO"
head -c 1000003 /dev/urandom >data

# Both ends of the file are inside blocks of 4 KiB.
give_to_linux "$DRIVE_4K"
head -c 2M /dev/urandom >expected
dd if=expected of="$DISK" bs=2M oflag=direct status=none
dd if=data of=expected bs=64K seek=5000 oflag=seek_bytes conv=notrunc status=none
give_to_libnvm "$DRIVE_4K"
nvm-ctl write --ctrl="$NODE" --input=data --offset=5000 --force
nvm-ctl verify --ctrl="$NODE" --input=data --offset=5000 --json >result
result_is '.drive == "pcie" and .verified and .bytes == 1000003'
nvm-ctl read --ctrl="$NODE" --offset=5000 --length=1000003 --output=copy
cmp data copy
expect_failure "block 0, from its byte 0, is not the test pattern" nvm-ctl verify --ctrl="$NODE"
give_to_linux "$DRIVE_4K"
first_bytes "$DISK" found
cmp expected found

# Commands of 32 KiB, and then the kernel's view of the same blocks.
give_to_libnvm "$DRIVE_SMALL"
nvm-ctl fill --ctrl="$NODE" --length=9M --force
bench --ctrl="$NODE" --offset=16384 --chunks=8 --verify
give_to_linux "$DRIVE_SMALL"
nvm-ctl verify --ctrl="$DISK" --length=9M

give_to_linux "$DRIVE_PLAIN"
blkdiscard --force --zeroout "$DISK" 2>/dev/null
mkfs.ext4 -q -E lazy_itable_init=0 "$DISK"
mkdir mounted
mount -o ro "$DISK" mounted
first_bytes "$DISK" before
held="cannot write to $DISK: it is mounted"
expect_failure "$held" nvm-ctl write --ctrl="$DISK" --input=data --force
expect_failure "$held" nvm-ctl fill --ctrl="$DISK" --force
expect_failure "$held" nvm-latency-bench --ctrl="$DISK" --write --force
expect_failure "is a block device" nvm-ctl read --ctrl=data --output="$DISK"
nvm-ctl verify --ctrl="$DISK" --input=before
umount mounted
give_to_libnvm "$DRIVE_PLAIN"
refused "$NODE"
nvm-ctl verify --ctrl="$NODE" --input=before
give_to_linux "$DRIVE_PLAIN"
e2fsck -fn "$DISK" >/dev/null

blkdiscard --force --zeroout "$DISK" 2>/dev/null
echo "label: gpt" | sfdisk --quiet "$DISK"
first_bytes "$DISK" before
refused "$DISK"
nvm-ctl verify --ctrl="$DISK" --input=before
blkdiscard --force --zeroout "$DISK" 2>/dev/null
expect_no_pins
