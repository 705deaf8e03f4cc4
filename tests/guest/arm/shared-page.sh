# shellcheck shell=bash
# A drive's registers may lie anywhere in a page of 64 KiB, unless another device's are there too.
# guests: arm64k-*

# bar_start DRIVE
bar_start() {
    cut -d ' ' -f 1 "$PCI/$1/resource" | head -1
}

# rescan ALIGNMENT: has Linux place two drives' BARs anew.
rescan() {
    echo "$1" >/sys/bus/pci/resource_alignment
    remove_device "$DRIVE_4K"
    [[ ! -d $PCI/$DRIVE_PLAIN ]] || remove_device "$DRIVE_PLAIN"
    echo 1 >/sys/bus/pci/rescan
    give_to_linux "$DRIVE_4K"
}

alignment=$(</sys/bus/pci/resource_alignment)
rescan ""
(($(bar_start "$DRIVE_4K") % 65536)) || fail "the drive's BAR starts a page"
load_modules
use_peer_bar
expect_failure dmesg nvm-ctl bind "$DRIVE_4K"
kernel_logged "BAR0 shares a page with $DRIVE_PLAIN"

remove_device "$DRIVE_PLAIN"
exchange_with_linux "$DRIVE_4K" 1 libnvm --path=direct
give_to_libnvm "$DRIVE_4K"
start_server "$NODE"
bench --ctrl="$NODE" --path=direct --threads=8 --chunks=2 --io-size=64K --output=by-client
result_is '.doorbell == "mmio"'
cmp from-us by-client
stop_server
expect_no_pins
rescan "$alignment"
