# shellcheck shell=bash
# Random 4 KiB reads by nvm-latency-bench, and by fio over Linux's driver and our export, in turns on one drive.
# A measurement, which CI does not run:
#     scripts/test-guest.sh --release --verbose tests/guest/beside-fio.sh
# guests: 6.12-noiommu
# timeout: 900

ROUNDS=9
TIME=2s

# note NAME DEPTH FILTER: adds a row. The filter finds commands, seconds, p50 and p99 in "result".
note() {
    jq -c --arg name "$1" --argjson depth "$2" "$3"' | {$name, $depth, iops: (.commands / .seconds), p50, p99}' \
        result >>rows
}

with_ours() {
    give_to_libnvm "$DRIVE_PLAIN"
    cpu_bench --ctrl="$NODE" --random --bw --queue="no=1,cmds=$1" --duration="$TIME"
    note nvm-latency-bench "$1" '{commands, seconds} + .latency_ns'
}

# fio_on NAME DEPTH DEVICE
fio_on() {
    fio --name=nvm --filename="$3" --ioengine=io_uring --direct=1 --rw=randread --bs=4096 \
        --iodepth="$2" --time_based --runtime="$TIME" --norandommap --readonly --lat_percentiles=1 \
        --output-format=json >result
    # shellcheck disable=SC2016 # It is jq's variable.
    note "$1" "$2" '.jobs[0] | select(.error == 0).read | .lat_ns.percentile as $at
        | {commands: .total_ios, seconds: (.runtime / 1000), p50: $at."50.000000", p99: $at."99.000000"}'
}

with_fio() {
    give_to_linux "$DRIVE_PLAIN"
    fio_on fio "$1" "$DISK"
}

with_export() {
    give_to_libnvm "$DRIVE_PLAIN"
    start_server "$DRIVE_PLAIN" --export
    fio_on "fio on the export" "$1" "$EXPORT"
    stop_server
}

modprobe ublk_drv
insmod "$LIBNVM_KO"
give_to_libnvm "$DRIVE_PLAIN"
nvm-ctl fill --ctrl="$NODE" --force 2>/dev/null
contenders=(with_ours with_fio with_export "${MORE_CONTENDERS[@]}")
for ((round = 0; round < ROUNDS; round++)); do
    for depth in 1 32; do
        for contender in "${contenders[@]}"; do "$contender" "$depth"; done
    done
done
expect $((2 * ROUNDS * ${#contenders[@]})) jq -s length rows

echo "$(fio --version), clock $(</sys/devices/system/clocksource/clocksource0/current_clocksource)"
echo "median (least to most) of $ROUNDS rounds"
jq -rs 'def spread(f): map(f | round) | sort | "\(.[length / 2 | floor]) (\(first) to \(last))";
    group_by(.depth, .name)[] | "depth \(first.depth), \(first.name): \(spread(.iops)) a second, "
    + "p50 \(spread(.p50 / 1000)) us, p99 \(spread(.p99 / 1000)) us"' rows
