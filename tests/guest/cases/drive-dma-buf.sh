# shellcheck shell=bash
# The direct path takes nv-p2p where that works, and otherwise a dma-buf, and says which.
# guests: 6.1-iommu 6.12-noiommu

# is_direct_by WAY
is_direct_by() {
    bench --ctrl="$DRIVE_PLAIN" --threads=64 --chunks=4 --io-size=96K --verify
    result_is '.path == "direct"'
    grep -q "^Path .*pinned by $1" summary || fail "it is not pinned by $1: $(<summary)"
    expect_no_pins
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_PLAIN"
nvm-ctl fill --ctrl="$DRIVE_PLAIN" --length=32M --force 2>/dev/null
is_direct_by nv-p2p
with refuse_nv_p2p 1 is_direct_by dma-buf
with table_version 0x30000 is_direct_by dma-buf

rmmod libnvm
insmod "$MODULES/libnvm-no-gpu.ko"
give_to_libnvm "$DRIVE_PLAIN"
with untranslated 1 is_direct_by dma-buf
nvm-ctl doctor --gpu=cpu --ctrl="$DRIVE_PLAIN" >said || true
grep -q "pinned by dma-buf" said || fail "$(<said)"
