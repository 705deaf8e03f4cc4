# shellcheck shell=bash
# Readers race each change of a file, after which another file takes its blocks. With no lease they lose.
# guests: 6.12-noiommu
# timeout: 400

declare -A CHANGES=(
    [overwrite]='dd if=new of=FILE bs=64K seek=1 count=2 conv=notrunc status=none'
    [direct-overwrite]='dd if=new of=FILE bs=64K seek=1 count=2 conv=notrunc oflag=direct status=none'
    [truncation]='truncate -s 100000 FILE'
    [hole]='fallocate --punch-hole -o 64K -l 320K FILE'
    [defragmentation]='DEFRAGMENT FILE >/dev/null'
    [copy-on-write]='cp --reflink FILE FILE.twin; dd if=new of=FILE conv=notrunc,fsync status=none; rm FILE.twin'
    [deletion]='rm FILE'
    [rewriting]=': >FILE; TAKE; cp new FILE'
)
declare -A DEFRAGMENTERS=([ext4]=e4defrag [xfs]=xfs_fsr)

# race FS CHANGE SEED
race() {
    local file=$1/file command=${CHANGES[$2]} part
    local take="sync -f $1; dd if=foreign of=$1/other bs=64K oflag=direct 2>/dev/null || :; rm $1/other"
    rm -f "$file"
    # Backwards, and between the blocks of another file, so that there is something to defragment.
    for part in 3 2 1 0; do
        dd if=old of="$file" bs=128K skip=$part seek=$part count=1 conv=notrunc oflag=direct status=none
        fallocate -o $((part << 16)) -l 64K "$1/between"
    done
    rm "$1/between"
    sync -f "$1"
    command=${command//FILE/$file}
    command=${command//DEFRAGMENT/${DEFRAGMENTERS[$1]}}
    guest-lease "$file" "$3" "${command//TAKE/$take}; $take"
}

# has_blocks FILE COUNT: of 512 bytes, with those that are set aside for a write.
has_blocks() {
    (($(stat -c %b "$1") >= $2))
}

mount_export
head -c 512K /dev/urandom | tr X Y >old
head -c 512K /dev/urandom | tr X Y >new
head -c 4M /dev/zero | tr '\0' X >foreign
for fs in ext4 xfs; do
    fallocate -l $(($(df --output=avail -k $fs | tail -1) - 2200))K $fs/filler
    for change in "${!CHANGES[@]}"; do
        [[ $fs-$change != ext4-copy-on-write ]] || continue
        for ((round = 0; round < ROUNDS; round++)); do
            race $fs "$change" $((seed = ${seed:-0} + 1)) || fail "$fs, $change, seed $seed"
        done
    done
done

# A direct write to a reflinked file is held up until its twin has gone and a kernel reads it.
mkdir groups
mount -t cgroup2 none groups
echo +io >groups/cgroup.subtree_control
mkdir groups/held
disk=$(<"/sys/block/${EXPORT##*/}/dev")
echo "$disk wbps=2" >groups/held/io.max
dd if=old of=xfs/file conv=fsync status=none
cp --reflink xfs/file xfs/twin
(echo 0 >groups/held/cgroup.procs && exec dd if=new of=xfs/file bs=512K conv=notrunc oflag=direct status=none) &
writer=$!
wait_until 10 has_blocks xfs/file 2048
: >xfs/twin
guest-lease xfs/file 0 "kill -0 $writer; echo $disk wbps=max >groups/held/io.max; tail --pid=$writer -f /dev/null"
wait $writer
cmp new xfs/file
rmdir groups/held

umount groups ext4 xfs
stop_server
NVM_TEST_NO_LEASES=1 start_server "$DRIVE_WIDE" --export
mount "${EXPORT}p1" ext4
expect_failure "foreign bytes" race ext4 truncation 0
umount ext4
stop_server
expect_no_pins
