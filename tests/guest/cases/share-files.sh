# shellcheck shell=bash
# Fragmented files on an export are read by the direct path, and Linux moves none of their bytes.
# guests: 6.12-noiommu
# timeout: 300

sectors_read() {
    local sectors
    read -r _ _ sectors _ <"/sys/block/${EXPORT##*/}/stat"
    echo "$sectors"
}

forget() {
    sync "$1"
    dd if="$1" iflag=nocache count=0 status=none
}

# is_staged FILE REASON
is_staged() {
    guest-files read "$1" >said
    grep -q "^staged: .*$2" said || fail "$1: $(<said)"
    cmp read "$1"
}

mount_export
head -c 70001 /dev/urandom >odd
for fs in ext4 xfs; do
    # Blocks that are allocated and never written must not show what they held.
    head -c 2M /dev/urandom >"$fs/old"
    sync "$fs/old"
    rm "$fs/old"
    sync -f "$fs"
    fallocate -l 2M "$fs/file"
    fio --name=holes --filename="$fs/file" --offset=1M --size=9M --io_size=4400k --rw=write:4k --bs=4k \
        --fallocate=none --refill_buffers >/dev/null
    cat odd >>"$fs/file"
    forget "$fs/file"
    (($(filefrag -v "$fs/file" | grep -c '^ *[0-9]*:') > 1000)) || fail "it has too few extents"

    before=$(sectors_read)
    guest-files read "$fs/file" >said
    grep -q ^direct said || fail "$(<said)"
    bench --ctrl="$fs/file" --threads=32 --chunks=2 --io-size=64K --output=by-bench
    result_is '.path == "direct" and .doorbell == "mmio"'
    expect "$before" sectors_read
    cp --reflink=never odd "$fs/dirty"
    guest-files joined "$fs/dirty" "$fs/file" >said
    grep -q ^direct said || fail "$(<said)"

    cmp read "$fs/file"
    (($(sectors_read) > before)) || fail "the counter does not count"
    cat odd "$fs/file" | cmp - joined
    cmp -n 4M by-bench "$fs/file"
    rm "$fs/file"
done
guest-files joined ext4/dirty xfs/dirty | grep -q ^direct
cat odd odd | cmp - joined

cp --reflink=always xfs/dirty xfs/clone
is_staged xfs/clone "shares blocks"
is_staged xfs/dirty "shares blocks"

# Reclaim may wait for the export, so the server must never wait for reclaim's I/O.
PF_MEMALLOC_NOIO=0x80000
(($(cut -d ' ' -f 9 "/proc/$SERVER/stat") & PF_MEMALLOC_NOIO)) || fail "the server is no I/O flusher"
grep -q '^VmLck:\s*[1-9]' "/proc/$SERVER/status" || fail "the server's memory is not locked"

umount xfs ext4
mount -o data=journal "${EXPORT}p1" ext4
is_staged ext4/dirty "goes through the journal"
umount ext4
dmsetup --noudevsync create stacked --table "0 $(blockdev --getsz "${EXPORT}p1") linear ${EXPORT}p1 0"
mount /dev/dm-0 ext4
is_staged ext4/dirty device-mapper
umount ext4
dmsetup --noudevsync remove stacked
mkfs.ext4 -qF -b 4096 -O inline_data -I 2048 "${EXPORT}p1"
mount "${EXPORT}p1" ext4
head -c 1500 odd >ext4/small
is_staged ext4/small inline
umount ext4
stop_server
expect_no_pins
