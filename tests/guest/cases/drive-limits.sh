# shellcheck shell=bash
# Privilege, the memlock limit and huge pages: each shortfall is named, with its remedy.
# guests: 6.12-noiommu

THP=/sys/kernel/mm/transparent_hugepage/enabled
read_drive=(nvm-cuda-bench --gpu=cpu --ctrl="${DRIVE_PLAIN#0000:}" --path=staged)

deep_queue() {
    bench --ctrl="$NODE" --path=staged --queues=1 --depth=2047 --io-size=512
}

expect_failure "nvme holds it.*help: .nvm-ctl bind $DRIVE_PLAIN.*/dev/nvme" "${read_drive[@]}"
expect_failure "no such drive.*insmod.sh" nvm-cuda-bench --gpu=cpu --ctrl=/dev/libnvm0
expect_failure "not an NVMe controller" nvm-cuda-bench --gpu=cpu --ctrl="$DECOY"

insmod "$LIBNVM_KO"
give_to_libnvm "$DRIVE_PLAIN"
expect_failure "CAP_SYS_RAWIO.*unprivileged=1" setpriv --bounding-set -sys_rawio "${read_drive[@]}"
expect_failure "memlock limit of 64 KiB.*ulimit -l" \
    prlimit --memlock=65536 setpriv --bounding-set -ipc_lock "${read_drive[@]}"
expect_no_pins

# With no IOMMU, a ring of 128 KiB is contiguous only in a huge page, of either kind.
trap 'echo always >"$THP" && echo 0 >/proc/sys/vm/nr_hugepages' EXIT
echo madvise >"$THP"
deep_queue
result_is '.workload.depth == 2047'
echo never >"$THP"
echo 4 >/proc/sys/vm/nr_hugepages
deep_queue
result_is '.workload.depth == 2047'
# Small pages can be neighbours by chance.
echo 0 >/proc/sys/vm/nr_hugepages
deep_queue
result_is '(.workload.depth < 2047) == any(.warnings[]; test("contiguous"))'
expect_no_pins
