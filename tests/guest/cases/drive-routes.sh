# shellcheck shell=bash
# A route that fails is tried once, while other queues keep reading. A table whose cache is larger
# than the BAR keeps the direct path, since the drive never writes into that cache.
# guests: 6.12-iommu 6.1-noiommu

# routes CACHE COMMAND...: runs the command once the other queues are reading.
routes() {
    local line
    coproc NVM_LOG=debug guest-routes "$NODE" "$1" 2>log
    local pid=$COPROC_PID
    exec 3<&"${COPROC[0]}"
    read -r line <&3 || fail "guest-routes did not start: $(<log)"
    "${@:2}"
    echo "$line" >&"${COPROC[1]}"
    cat <&3 >paths
    wait "$pid" || fail "guest-routes failed: $(<log)"
    expect_no_pins
}

set_switch() {
    echo "$2" >"$MOCK/$1"
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_PLAIN"

routes 32M set_switch bar_limit $((24 << 20))
expect $'direct\ndirect\ndirect' cut -d: -f1 paths

# The rings fit, and the 4 MiB that a kernel's queues have for pread do not. A table needs less.
routes 1M set_switch bar_limit $((4 << 20))
expect $'staged\nstaged\ndirect' cut -d: -f1 paths
expect 2 grep -c '^staged: .*cannot pin 4 MiB.*BAR1' paths

set_switch bar_limit $((24 << 20))
routes 1M set_switch misroute 1
expect 3 grep -c '^staged: the first read.*did not complete' paths
expect 2 grep -c 'is broken' log
