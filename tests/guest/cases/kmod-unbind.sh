# shellcheck shell=bash
# Unbind waits for the last close, and the module cannot be unloaded until then.
# guests: 6.1-iommu 6.12-noiommu

load_modules
give_to_libnvm "$DRIVE_SLOW"
start_holder keep-reading
expect_failure "in use" rmmod libnvm

unbind "$DRIVE_SLOW" &
unbinder=$!
wait_until 10 kernel_logged "waiting for process $HOLDER"
expect ENODEV kmod-check open "$NODE"
sleep 1
kill -0 "$unbinder"
holds "$MOCK/pins" 2

kill_holder
wait "$unbinder"
[[ ! -e $NODE ]]
expect_no_pins

# A process that unbinds the drive it holds waits for itself, but can be killed.
give_to_libnvm "$DRIVE_SLOW"
(exec 3<>"$NODE" && unbind "$DRIVE_SLOW") &
HOLDER=$!
wait_until 10 kernel_logged "waiting for process $HOLDER"
kill_holder
compare_with_linux "$DRIVE_SLOW" 1 host
