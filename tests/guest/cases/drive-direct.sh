# shellcheck shell=bash
# The direct path, verified, with queues and data in the peer's BAR.
# guests: 6.1-noiommu 6.12-iommu

direct() {
    bench --ctrl="$NODE" --path=direct --verify --threads=64 --chunks=4 "$@"
    result_is '.verified and .path == "direct" and .doorbell == "mmio" and .errors == 0'
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_WIDE"
direct --rw=write --force --io-size=16K

# The mock counts the pins that a run gives back.
before=$(<"$MOCK/live_unpins")
direct --sq=gpu
(($(<"$MOCK/live_unpins") - before >= 3)) || fail "the rings and the data were not in the BAR"
result_is '.commands == 256 and .ordering_commands == 0'

direct --ordering=read
result_is '.commands == 256 and .ordering_commands > 0'
direct --sq=host --queues=128 --io-size=512 --inflight=2
# One request spans scattered pages, and is split at MDTS.
direct --threads=2 --chunks=2 --io-size=1M
result_is '.commands == 8'

if [[ $IOMMU == on ]]; then
    echo 1 >"$MOCK/untranslated"
    direct --rw=mixed
fi

# Linux reads what the direct path wrote, and the check finds a block that Linux has changed.
direct --output=written
give_to_linux "$DRIVE_WIDE"
dd if="$DISK" bs=1M count=1 iflag=direct status=none | cmp - written
dd if=/dev/urandom of="$DISK" bs=512 seek=77 count=1 oflag=direct status=none
give_to_libnvm "$DRIVE_WIDE"
expect_failure "block 77" nvm-cuda-bench --gpu=cpu --ctrl="$NODE" --path=direct --verify
expect_no_pins
