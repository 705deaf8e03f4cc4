# shellcheck shell=bash
# A file system goes from Linux's driver to the export and back, and keeps what was synced.
# guests: 6.12-iommu

on_export() {
    give_to_libnvm "$DRIVE_PLAIN"
    start_server "$DRIVE_PLAIN" --export
    mount "$EXPORT" disk
}

# Checks the file system under Linux's driver, after the journal that a crash has left.
check_under_linux() {
    expect_no_pins
    give_to_linux "$DRIVE_PLAIN"
    mount "$DISK" disk
    cmp "$1" "disk/$1"
    umount disk
    e2fsck -fn "$DISK" >/dev/null
}

modprobe ublk_drv
load_modules
mkdir disk
head -c 1M /dev/urandom >first
head -c 1M /dev/urandom >second
give_to_linux "$DRIVE_PLAIN"
mkfs.ext4 -qF "$DISK"
mount "$DISK" disk
cp first disk/
umount disk

on_export
cmp first disk/first
queue=/sys/block/${EXPORT##*/}/queue
holds "$queue/fua" 1
holds "$queue/write_cache" "write back"
fio --name=mixed --directory=disk --size=4M --rw=randrw --bsrange=4k-300k --direct=1 --ioengine=libaio \
    --iodepth=16 --fsync=8 --verify=crc32c --verify_fatal=1 >fio.out || fail "$(<fio.out)"
fstrim disk
expect_failure "exported as $EXPORT" nvm-ctl fill --ctrl="$DRIVE_PLAIN" --length=4K --force

# A reset in the middle of its I/O costs the file system nothing.
setpci -s "$DRIVE_PLAIN" COMMAND=0:4
dd if=disk/first bs=64K iflag=direct status=none | cmp - first
server_is '.resets == 1'

kill "$SERVER"
wait_until 10 grep -q "not stopping: $EXPORT is mounted" server.out
cmp first disk/first
umount disk
stop_server
[[ ! -e $EXPORT ]] || fail "$EXPORT is still there"
check_under_linux first

on_export
cp second disk/
sync disk/second
kill_server
umount disk
check_under_linux second

# The next server takes the place of the one that was killed.
on_export
umount disk
stop_server
expect 0 sh -c 'ls /sys/class/ublk-char | wc -l'
