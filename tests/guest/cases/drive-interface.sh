# shellcheck shell=bash
# The programs' interface on a PCIe drive: what it writes at an odd byte it gathers back, and Linux
# finds there.
# guests: 6.1-iommu
# timeout: 180

# exchange DRIVE ROW_BYTES...
exchange() {
    head -c 300001 /dev/urandom >data
    give_to_libnvm "$1"
    guest-interface "$NODE" data "${@:2}"
    give_to_linux "$1"
    dd if="$DISK" of=read-back bs=1M count=1 iflag=direct status=none
    cmp --ignore-initial=0:1001 --bytes=300001 data read-back
    expect_no_pins
}

load_modules
use_peer_bar
exchange "$DRIVE_4K" 400 20000
# The CPU has one of its two queue pairs.
exchange "$DRIVE_SMALL" 3072
