# shellcheck shell=bash
# A drive that vanishes during I/O is removed at once, and its holder gets errors.
# guests: 6.1-noiommu 6.12-iommu

pull_drive() {
    pause_holder
    cut_power
    kill -CONT "$HOLDER"
}

expect_revoked() {
    wait_until 10 holds holder.out $'ready\nrevoked'
    [[ ! -e $NODE ]]

    # The drive comes back and works, while the old holder still has its dead file and mapping.
    restore_power
    compare_with_linux "$DRIVE_HOTPLUG" 1 gpu
    kill_holder
}

load_modules
give_to_libnvm "$DRIVE_HOTPLUG"
start_holder removal
pull_drive
remove_device "$DRIVE_HOTPLUG"
expect_revoked

# The same while an unbind is waiting for the holder.
give_to_libnvm "$DRIVE_HOTPLUG"
start_holder removal
unbind "$DRIVE_HOTPLUG" &
unbinder=$!
wait_until 10 kernel_logged "waiting for process $HOLDER"
pull_drive
wait "$unbinder"
remove_device "$DRIVE_HOTPLUG"
expect_revoked
