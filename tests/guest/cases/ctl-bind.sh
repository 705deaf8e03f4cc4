# shellcheck shell=bash
# Binding refuses a drive that is in use, says what uses it, and leaves its data intact.
# guests: 6.1-iommu

# refused REGEX: neither drive moves.
refused() {
    expect_failure "cannot bind $DRIVE_SPARSE: .*$1.*help: " nvm-ctl bind "$DRIVE_4K" "$DRIVE_SPARSE"
    bound_to "$DRIVE_SPARSE" nvme
    bound_to "$DRIVE_4K" nvme
    holds "$PCI/$DRIVE_SPARSE/driver_override" "(null)"
}

insmod "$LIBNVM_KO"
modprobe -a ext4 crc32c_generic dm-mod loop
give_to_linux "$DRIVE_SPARSE" 7
addpart "$DISK" 1 2048 65536
part=${DISK}p1
mke2fs -qF -t ext4 "$part"
mkdir mnt
mount "$part" mnt
head -c 1M /dev/urandom | tee kept >mnt/file

refused "$part is mounted on $TMPDIR/mnt"
nvm-ctl list --json >result
result_is ".drives[] | select(.address == \"$DRIVE_SPARSE\") | .driver == \"nvme\" and
    .serial == \"sparse\" and .bytes == 3 * 64 * 1048576 and .holders == [\"$part is mounted on $TMPDIR/mnt\"]"

# Mounted only in another namespace, as in a container.
unshare --mount sleep 60 &
wait_until 10 holds "/proc/$!/comm" sleep
umount mnt
refused "$part is mounted on $TMPDIR/mnt for process $! \(sleep\)"
kill $!
wait $! || true

# Mounted nowhere that can be seen.
mount "$part" mnt
exec 3<mnt/file
umount --lazy mnt
refused "$DISK is claimed"
exec 3<&-

exec 3<"$part"
refused "$part is open in process $BASHPID"
exec 3<&-

dmsetup create --noudevsync --uuid LVM-test vg-data --table "0 8 linear $part 0"
refused "$part is part of LVM volume vg-data"
dmsetup remove --noudevsync vg-data

loop=$(losetup --find --show --read-only "$part")
refused "$part is part of $loop"
losetup --detach "$loop"

e2fsck -fn "$part"
mount -o ro "$part" mnt
cmp kept mnt/file
umount mnt

give_to_linux "$DRIVE_SPARSE" 2
mkswap -q "$DISK"
swapon "$DISK"
refused "$DISK is swap"
swapoff "$DISK"

# With nothing left on it, it moves; and a node names it as well as an address does.
expect "$DRIVE_SPARSE: nvme -> libnvm helper (/dev/libnvm0)" nvm-ctl bind "$DISK"
nvm-ctl unbind /dev/libnvm0
bound_to "$DRIVE_SPARSE" nvme
