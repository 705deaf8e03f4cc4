# shellcheck shell=bash
# After a fatal PCIe error the holder gets an error, and then both we and Linux can use the drive.
# guests: 6.1-noiommu 6.12-iommu

# A struct aer_error_inj: a malformed TLP at HOTPLUG_PORT, since QEMU's controller has no AER.
inject_fatal_error() {
    { printf '\0\x0a\0\0\0\0\4\0' && head -c 24 /dev/zero; } >error
    dd if=error of=/dev/aer_inject status=none
}

modprobe aer_inject
load_modules
use_peer_bar
give_to_libnvm "$DRIVE_HOTPLUG"
start_bench "$NODE" --threads=8
inject_fatal_error
if wait "$HOLDER"; then fail "the benchmark succeeded: $(<holder.out)"; fi
grep -q '^error: ' holder.out || fail "the benchmark gave no error: $(<holder.out)"
wait_until 20 kernel_logged "device recovery successful"
expect_no_pins

bench --ctrl="$DRIVE_HOTPLUG" --path=direct --chunks=2
compare_with_linux "$DRIVE_HOTPLUG" 1 gpu
