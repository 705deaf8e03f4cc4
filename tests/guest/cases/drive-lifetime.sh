# shellcheck shell=bash
# kill -9, Ctrl-C, an unbind and a power cut, each during our driver's I/O, leave no pin behind.
# guests: 6.1-noiommu

# ends_with REGEX: the benchmark exits with 1, and says that.
ends_with() {
    local status=0
    wait "$HOLDER" || status=$?
    ((status == 1)) || fail "the benchmark ended with $status: $(<holder.out)"
    grep -qE "$1" holder.out || fail "the benchmark did not say '$1': $(<holder.out)"
    expect_no_pins
}

load_modules
use_peer_bar
nvm-ctl bind "$DRIVE_SLOW" "$DRIVE_HOTPLUG"
for path in direct staged; do
    start_bench "$DRIVE_SLOW" --path="$path"
    if nothing_is_pinned; then fail "the benchmark has pinned nothing"; fi
    kill_holder
    if is_bus_master "$DRIVE_SLOW"; then fail "the drive is still a bus master"; fi
    expect_no_pins
done

start_bench "$DRIVE_SLOW" --path=direct
culprit="process $HOLDER \(nvm-cuda-bench\)"
expect_failure "$culprit has it open" nvm-cuda-bench --gpu=cpu --ctrl="$DRIVE_SLOW"
expect_failure "open in $culprit" nvm-ctl unbind "$DRIVE_SLOW"
unbind "$DRIVE_SLOW" &
unbinder=$!
wait_until 10 kernel_logged "waiting for process $HOLDER"
kill -TERM "$HOLDER"
ends_with interrupted
wait "$unbinder"
nvm-ctl unbind "$DRIVE_SLOW"
exchange_with_linux "$DRIVE_SLOW" 1 libnvm --path=direct

start_bench "$DRIVE_HOTPLUG" --path=direct
pause_holder
cut_power
remove_device "$DRIVE_HOTPLUG"
kill -CONT "$HOLDER"
ends_with "the controller is gone"
restore_power
exchange_with_linux "$DRIVE_HOTPLUG" 1 libnvm --path=direct
