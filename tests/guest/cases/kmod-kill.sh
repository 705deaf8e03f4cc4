# shellcheck shell=bash
# kill -9 with reads in flight: the drive is stopped first, and only then are the pins released.
# guests: 6.1-iommu 6.12-noiommu

load_modules
give_to_libnvm "$DRIVE_SLOW"
for _ in 1 2 3; do
    start_holder keep-reading
    holds "/sys/class/misc/${NODE##*/}/holder" "$HOLDER"
    holds "$MOCK/pins" 2
    is_bus_master "$DRIVE_SLOW"

    kill_holder
    holds "/sys/class/misc/${NODE##*/}/holder" 0
    if is_bus_master "$DRIVE_SLOW"; then fail "the drive is still a bus master"; fi
    expect_no_pins
done
holds "$MOCK/live_unpins" 0
kernel_logged "shut down a controller that was left running"
compare_with_linux "$DRIVE_SLOW" 1 gpu
