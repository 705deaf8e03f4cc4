# shellcheck shell=bash
# When a route is refused or loses its transfers, auto takes the next and says why. A path that was
# asked for by name fails, with the remedy.
# guests: 6.1-iommu

# falls_back REASON [REMEDY]
falls_back() {
    bench --ctrl="$DRIVE_PLAIN" --verify --chunks=2
    result_is '.verified and .path == "staged" and .doorbell == "mmio"'
    grep -q "^Path .*$1" summary || fail "the reason is not '$1': $(<summary)"
    expect_failure "$1.*help: .*${2:-}" nvm-cuda-bench --gpu=cpu --ctrl="$DRIVE_PLAIN" --path=direct
    expect_no_pins
}

# relays REASON
relays() {
    bench --ctrl="$DRIVE_PLAIN" --verify --chunks=2
    result_is '.verified and .path == "direct" and .doorbell == "relayed"'
    grep -q "^Path .*$1" summary || fail "the reason is not '$1': $(<summary)"
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_PLAIN"
bench --ctrl="$DRIVE_PLAIN" --rw=write --force --chunks=2
result_is '.path == "direct"'

with bar_limit 65536 falls_back "BAR1 is 256 MiB, 64 KiB in use" "resizable BAR"
with refuse_pin 1 falls_back "no persistent pins" "--path=staged"
with table_version 0x30000 with refuse_peer 1 falls_back "page tables.*as a dma-buf"
with misroute 1 falls_back "did not complete"
NVM_TEST_GPU_DOORBELLS=refused relays "may not write the drive's doorbells"
NVM_TEST_GPU_DOORBELLS=lost relays "did not complete"

# The queues fit BAR1, and then the buffer does not.
with bar_limit $((1 << 20)) expect_failure "cannot pin 2 MiB of GPU $MOCK_GPU for $DRIVE_PLAIN: BAR1" \
    nvm-cuda-bench --gpu=cpu --ctrl="$DRIVE_PLAIN" --path=direct --io-size=64K

rmmod libnvm
insmod "$MODULES/libnvm-no-gpu.ko"
with refuse_peer 1 falls_back "built without nv-p2p.*as a dma-buf"
compare_with_linux "$DRIVE_PLAIN" 1 host
