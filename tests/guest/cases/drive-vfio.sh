# shellcheck shell=bash
# VFIO: a peer's BAR, the relay where sysfs is closed to the user, refusals, and kill -9.
# guests: 6.12-iommu
# needs: iommu

as_nobody() {
    setpriv --reuid=65534 --regid=65534 --clear-groups "$@"
}

load_mock
modprobe -a vfio-pci vfio_iommu_type1
nvm-ctl bind --driver=vfio-pci "$DRIVE_PLAIN" "$DRIVE_SLOW"
(
    use_peer_bar
    bench --ctrl="$DRIVE_PLAIN" --path=direct --rw=write --force --verify --io-size=128K --chunks=1
    result_is '.verified and .doorbell == "mmio"'
)
bench --ctrl="$DRIVE_PLAIN" --path=staged --queues=1 --depth=2047 --io-size=512 --verify
result_is '.verified and .workload.depth == 2047'

# The checkout may be in a directory that only its owner can enter.
cp "$(command -v nvm-cuda-bench)" .
read_drive=(./nvm-cuda-bench --gpu=cpu --ctrl="$DRIVE_PLAIN" --path=staged --verify --json)
group=/dev/vfio/$(basename "$(readlink "$PCI/$DRIVE_PLAIN/iommu_group")")
expect_failure "chown. $group" as_nobody "${read_drive[@]}"
chown 65534 "$group"
chmod 666 /dev/vfio/vfio
as_nobody "${read_drive[@]}" >result
result_is '.verified and .doorbell == "relayed"'
expect_failure "memlock limit of 64 KiB" as_nobody prlimit --memlock=65536 "${read_drive[@]}"

start_bench "$DRIVE_SLOW" --path=staged
culprit="open in process $HOLDER \(nvm-cuda-bench\)"
expect_failure "$culprit" nvm-cuda-bench --gpu=cpu --ctrl="$DRIVE_SLOW"
expect_failure "$culprit" nvm-ctl unbind "$DRIVE_SLOW"
kill_holder
expect_no_pins
nvm-ctl unbind "$DRIVE_SLOW"
exchange_with_linux "$DRIVE_SLOW" 1 vfio-pci
