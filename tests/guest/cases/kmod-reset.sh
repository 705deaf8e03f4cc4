# shellcheck shell=bash
# A controller that cannot be disabled gets a function reset, and works afterwards.
# guests: 6.1-iommu 6.12-noiommu

# The BAR that QEMU mapped last hides any other at its address, until a reset maps that one again.
hide_registers_behind_decoy() {
    local start
    read -r start _ <"$PCI/$1/resource"
    setpci -s "$DECOY" COMMAND=0:2 BASE_ADDRESS_2="$(printf %x $((start & 0xffffffff)))" \
        BASE_ADDRESS_3="$(printf %x $((start >> 32)))" COMMAND=2:2
}

load_modules
give_to_libnvm "$DRIVE_SLOW"
trap 'setpci -s "$DECOY" COMMAND=0:2' EXIT

exec 3<>"$NODE"
hide_registers_behind_decoy "$DRIVE_SLOW"
exec 3>&-
kernel_logged "cannot disable the controller \((-ETIMEDOUT|-110)\); resetting"
setpci -s "$DECOY" COMMAND=0:2
kmod-check round-trip "$NODE" gpu

# Memory decoding goes off during I/O, while an unbind holds the device's lock.
start_holder keep-reading
unbind "$DRIVE_SLOW" &
unbinder=$!
wait_until 10 kernel_logged "waiting for process $HOLDER"
pause_holder
setpci -s "$DRIVE_SLOW" COMMAND=0:2
kill_holder
wait "$unbinder"
kernel_logged "cannot disable the controller \((-ENXIO|-6)\); resetting"

if kernel_logged "cannot reset"; then fail "a reset failed"; fi
holds "$MOCK/live_unpins" 0
compare_with_linux "$DRIVE_SLOW" 1 gpu
