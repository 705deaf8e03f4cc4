#!/bin/bash
# Runs in the guest. CASES is a list of NAME:SECONDS; each gets a line that starts with ok or FAIL.

# shellcheck source=tests/guest/lib.sh
source "$ROOT/tests/guest/lib.sh"

# Leaves the guest as a case may expect it: every drive with nvme, and neither module loaded.
restore() {
    local mount drive
    while read -r _ mount _; do
        [[ $mount != "$TMPDIR"/* ]] || umount -l "$mount"
    done </proc/mounts
    [[ ! -d /sys/module/libnvm ]] || rmmod libnvm
    [[ ! -d /sys/module/nv_p2p_mock ]] || rmmod nv_p2p_mock
    [[ -d /sys/module/nvme ]] || modprobe nvme
    [[ -d $PCI/$DRIVE_HOTPLUG ]] || restore_power
    for drive in "${DRIVES[@]}"; do
        give_to_linux "$drive"
    done
    rm -rf "$TMPDIR"
    mkdir "$TMPDIR"
}

run_case() {
    cd "$TMPDIR"
    # shellcheck source=/dev/null
    source "$CASE_FOLDER/$1.sh"
}

# contained SECONDS COMMAND...: stops at the first error, and leaves no process behind.
contained() {
    local seconds=$1 job watchdog first status
    shift
    set -m
    (
        set -Eeuo pipefail
        trap 'echo "failed: $BASH_COMMAND" >&2 && print_callers' ERR
        "$@"
    ) &
    job=$!
    sleep "$seconds" &
    watchdog=$!
    set +m
    wait -n -p first "$job" "$watchdog"
    status=$?
    if ((first == watchdog)); then
        echo "timed out after $seconds s"
        status=1
    fi
    disown -a
    kill -KILL -- "-$job" "$watchdog" 2>/dev/null
    # A process that is stuck in the kernel outlives this, and then restore fails.
    (wait_until 10 group_is_gone "$job")
    return "$status"
}

group_is_gone() {
    ! kill -0 -- "-$1" 2>/dev/null
}

echo "Linux $(</proc/sys/kernel/osrelease), IOMMU $IOMMU"
contained 60 restore
for entry in $CASES; do
    name=${entry%:*} start=$SECONDS
    # Not in a condition, where bash would ignore set -e for the whole case.
    contained "${entry#*:}" run_case "$name" >/run/output 2>&1
    failed=$?
    contained 60 restore >>/run/output 2>&1
    ((failed |= $?))
    dmesg --read-clear >/run/dmesg
    if grep -m 1 -B 3 -A 40 -Ef "$ROOT/tests/guest/rig/kernel-faults.txt" /run/dmesg >/run/fault; then
        echo "the kernel logged a warning or a fault" >>/run/output
        mv /run/fault /run/dmesg
        failed=1
    fi

    if ((failed)); then
        echo "FAIL $name ($((SECONDS - start)) s)"
        tail -n 60 /run/output /run/dmesg | sed 's/^/    /'
    else
        echo "ok   $name ($((SECONDS - start)) s)"
        ((!VERBOSE)) || sed 's/^/    /' /run/output
    fi
done
# Changing the port's settings waits until it has sent everything.
stty sane <&1
