# shellcheck shell=bash
# Guests that stop making progress.

STALL_SECONDS=120
# What Linux reports of a CPU or a task that has stopped, as opposed to one that has gone wrong.
STALL_REPORTS='Call Trace:|blocked for more than|BUG: (soft|workqueue) lockup'

# watch_pulse DIR PID: waits for QEMU. If its pulse stops, it leaves DIR/stalled, with the CPUs' state.
# The race in QEMU that stops the pulse can also crash it; see docs/kernel-module.md.
watch_pulse() {
    local dir=$1 qemu=$2 beats=0 status=0 now deadline=$((SECONDS + STALL_SECONDS))
    while kill -0 "$qemu" 2>/dev/null; do
        sleep 1
        now=$(stat -c %s "$dir/pulse")
        ((now == beats)) || beats=$now deadline=$((SECONDS + ${NVM_TEST_STALL_SECONDS:-$STALL_SECONDS}))
        ((SECONDS > deadline)) || continue
        # Opened for reading too, the pipe cannot block.
        printf '%s\n' 'info lapic 0' 'info lapic 1' 'info registers -a' quit 1<>"$dir/monitor.in"
        timeout 10 tail --pid="$qemu" -f /dev/null || kill "$qemu"
        grep -av '(qemu)' "$dir/monitor.out" >"$dir/stalled"
        break
    done
    wait "$qemu" || status=$?
    ((status != 128 + $(kill -l SEGV))) || echo "QEMU died of SIGSEGV" | tee "$dir/stalled"
    [[ $status == 0 && ! -e $dir/stalled ]]
}

# only_stalled DIR: whether a new guest would hide no fault. One whose trace has our modules is theirs.
only_stalled() {
    [[ -e $1/stalled ]] && ! grep -aqE '\[(libnvm|nv_p2p_mock)\]' "$1/console.log" &&
        ! grep -aEf "$ROOT/tests/guest/rig/kernel-faults.txt" "$1/console.log" |
        grep -acvE "$STALL_REPORTS" >/dev/null
}
