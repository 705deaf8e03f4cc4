# shellcheck shell=bash
# shellcheck disable=SC2034 # The cases use these names.
# What every case can use. docs/kernel-module.md says how to write one.

PCI=/sys/bus/pci/devices

# Each namespace holds 64 MiB, and keeps what earlier cases wrote.
DRIVE_PLAIN=0000:00:04.0   # 512 B blocks
DRIVE_4K=0000:00:05.0      # 4 KiB blocks
DRIVE_SMALL=0000:00:06.0   # MDTS of 32 KiB, or a page if that is larger; two queue pairs
DRIVE_SPARSE=0000:00:07.0  # namespaces 2, 5 (4 KiB blocks) and 7
DRIVE_WIDE=0000:00:08.0    # 128 queue pairs
DRIVE_SLOW=0000:00:09.0    # 200 commands a second, so that they stay in flight
DRIVE_FAULTY=0000:00:0d.0  # see add_faulty_drive in rig/machine.sh
DRIVE_HOTPLUG=0000:01:00.0 # in a slot; see cut_power
DRIVES=("$DRIVE_PLAIN" "$DRIVE_4K" "$DRIVE_SMALL" "$DRIVE_SPARSE" "$DRIVE_WIDE" "$DRIVE_SLOW"
    "$DRIVE_FAULTY" "$DRIVE_HOTPLUG")

HOTPLUG_PORT=0000:00:0a.0
MOCK_GPU=0000:00:0b.0 # 256 MiB in BAR2
DECOY=0000:00:0c.0       # BAR2 reads like a controller that stays ready

LIBNVM_KO=$MODULES/kmod/libnvm.ko
MOCK_KO=$MODULES/kmod/test/nv_p2p_mock.ko
MOCK=/sys/module/nv_p2p_mock/parameters

# Assertions

print_callers() {
    local i
    for ((i = 1; i < ${#BASH_SOURCE[@]}; i++)); do
        [[ ${BASH_SOURCE[i]} == */rig/* ]] || echo "  at ${BASH_SOURCE[i]##*/}:${BASH_LINENO[i - 1]}" >&2
    done
}

fail() {
    echo "failed: $*" >&2
    print_callers
    exit 1
}

# expect TEXT COMMAND...: the command succeeds, and prints exactly that.
expect() {
    local wanted=$1 got
    shift
    got=$("$@") || fail "$* exited with $?"
    [[ $got == "$wanted" ]] || fail "$* printed '$got', not '$wanted'"
}

# expect_failure REGEX COMMAND...: the command fails, and its output matches.
expect_failure() {
    local wanted=$1 got
    shift
    if got=$("$@" 2>&1); then fail "$* succeeded: $got"; fi
    [[ $got =~ $wanted ]] || fail "$* printed '$got', without '$wanted'"
}

# wait_until SECONDS COMMAND...
wait_until() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS <= deadline)) || fail "gave up waiting for: $*"
        sleep 0.05
    done
}

# holds FILE TEXT: whether a file, such as an attribute in sysfs, holds exactly that.
holds() {
    [[ -e $1 && $(<"$1") == "$2" ]]
}

kernel_logged() {
    [[ $(dmesg) =~ $1 ]]
}

# Whether no page is pinned, by the counts of the kernel and of the mock.
nothing_is_pinned() {
    local counts
    echo 1 >/proc/sys/vm/stat_refresh
    counts=$(</proc/vmstat)
    [[ $counts =~ nr_foll_pin_acquired\ ([0-9]+).nr_foll_pin_released\ ([0-9]+) ]] &&
        ((BASH_REMATCH[1] == BASH_REMATCH[2])) &&
        { [[ ! -d $MOCK ]] || holds "$MOCK/pins" 0; }
}

expect_no_pins() {
    nothing_is_pinned || fail "pins are left: $(grep -s . "$MOCK/pins"; grep foll_pin /proc/vmstat)"
}

# Modules and drives

# With an IOMMU, the mock GPU is identity-mapped unless GPU_DOMAIN is DMA.
load_mock() {
    [[ $IOMMU == off ]] || echo "${GPU_DOMAIN:-identity}" >"$PCI/$MOCK_GPU/iommu_group/type"
    insmod "$MOCK_KO"
}

load_modules() {
    insmod "$LIBNVM_KO"
    load_mock
}

# The scripts look for the module beside themselves, and the guest's is built elsewhere.
copy_scripts() {
    mkdir scripts
    cp "$ROOT"/scripts/{insmod,rmmod}.sh scripts/
}

# bound_to DRIVE DRIVER
bound_to() {
    [[ -e /sys/bus/pci/drivers/$2/$1 ]]
}

unbind() {
    [[ ! -e $PCI/$1/driver ]] || echo "$1" >"$PCI/$1/driver/unbind"
}

# offer DRIVE DRIVER: names the driver to the device, or none if empty, and lets it probe.
offer() {
    unbind "$1"
    echo "$2" >"$PCI/$1/driver_override"
    echo "$1" >/sys/bus/pci/drivers_probe
}

# give_to_libnvm DRIVE: also sets NODE to its /dev/libnvmN.
give_to_libnvm() {
    offer "$1" "libnvm helper"
    bound_to "$1" "libnvm helper" || fail "libnvm did not take $1"
    local nodes=("$PCI/$1"/misc/*)
    NODE=/dev/${nodes[0]##*/}
}

give_to_vfio() {
    modprobe -a vfio-pci vfio_iommu_type1
    offer "$1" vfio-pci
    bound_to "$1" vfio-pci || fail "vfio-pci did not take $1"
}

# give_to_linux DRIVE [NSID]: also sets DISK to the namespace's block device (default: the first).
give_to_linux() {
    bound_to "$1" nvme || offer "$1" ""
    wait_until 20 find_disk "$@"
}

find_disk() {
    local namespace nsid
    for namespace in "$PCI/$1"/nvme/nvme*/nvme*n*; do
        DISK=/dev/${namespace##*/}
        [[ -b $DISK && -e $namespace/nsid ]] && read -r nsid <"$namespace/nsid" &&
            [[ $nsid == "${2:-$nsid}" ]] && return
    done
    return 1
}

is_bus_master() {
    local command
    command=$(setpci -s "$1" COMMAND)
    ((0x$command & 4))
}

# DRIVE_HOTPLUG stops answering at once, and nobody is told. remove_device then tells the kernel.
cut_power() {
    setpci -s "$HOTPLUG_PORT" CAP_EXP+18.w=0400:0400
}

remove_device() {
    echo 1 >"$PCI/$1/remove"
}

restore_power() {
    setpci -s "$HOTPLUG_PORT" CAP_EXP+18.w=0000:0400
    echo 1 >"$PCI/$HOTPLUG_PORT/rescan"
}

# with SWITCH VALUE COMMAND...: sets one of the mock's parameters for a command.
with() {
    local before
    before=$(<"$MOCK/$1")
    echo "$2" >"$MOCK/$1"
    "${@:3}"
    echo "$before" >"$MOCK/$1"
}

# Sharing

# start_server DRIVE [ARGUMENT...]: sets SERVER, and with --export, EXPORT to its block device.
start_server() {
    rm -f server.out
    nvm-ctl serve "$@" >server.out 2>&1 &
    SERVER=$!
    wait_until 30 test -s server.out
    [[ $(<server.out) =~ ^serving.*client(, exported as (.*))? ]] || fail "$(<server.out)"
    EXPORT=${BASH_REMATCH[2]}
}

stop_server() {
    kill "$SERVER"
    wait "$SERVER" || fail "the server failed: $(<server.out)"
}

kill_server() {
    HOLDER=$SERVER kill_holder
}

# server_is FILTER: a jq filter finds the server's entry in the list true.
server_is() {
    nvm-ctl list --json | jq -e ".servers[0] | $1" >/dev/null
}

# Makes ext4 and XFS on two partitions of an export, and mounts them on those names.
mount_export() {
    modprobe ublk_drv
    load_modules
    use_peer_bar
    give_to_libnvm "$DRIVE_WIDE"
    start_server "$DRIVE_WIDE" --export
    blkdiscard -f "$EXPORT" 2>/dev/null
    printf ',20M\n,\n' | sfdisk --quiet "$EXPORT"
    mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 "${EXPORT}p1"
    # Only with these does mkfs.xfs make a file system below 300 MB.
    TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 mkfs.xfs -q "${EXPORT}p2" >/dev/null
    mkdir ext4 xfs
    mount "${EXPORT}p1" ext4
    mount "${EXPORT}p2" xfs
}

# Data

# compare_with_linux DRIVE NSID MEMORY: what either driver writes, the other reads back.
compare_with_linux() {
    local drive=$1 nsid=$2 memory=$3
    head -c 1M /dev/urandom >from-linux
    head -c 1M /dev/urandom >from-libnvm

    give_to_linux "$drive" "$nsid"
    dd if=from-linux of="$DISK" bs=1M oflag=direct status=none
    give_to_libnvm "$drive"
    kmod-check exchange "$NODE" "$memory" "$nsid" from-linux from-libnvm
    give_to_linux "$drive" "$nsid"
    dd if="$DISK" of=read-back bs=1M count=1 iflag=direct status=none
    cmp from-libnvm read-back
    expect_no_pins
}

# bench ARGUMENT...: runs the CPU simulator on a drive. Its JSON goes to the file "result".
bench() {
    nvm-cuda-bench --gpu=cpu --json "$@" >result 2>summary || fail "nvm-cuda-bench $*: $(<summary)"
}

# cpu_bench ARGUMENT...: the same for nvm-latency-bench.
cpu_bench() {
    nvm-latency-bench --json "$@" >result 2>summary || fail "nvm-latency-bench $*: $(<summary)"
}

# result_is FILTER: a jq filter finds the file "result" true.
result_is() {
    jq -e "$1" result >/dev/null || fail "not $1: $(jq -c . result)"
}

# From here on, the CPU simulator's "GPU memory" is the mock's BAR.
use_peer_bar() {
    export NVM_TEST_GPU_MEMORY=/dev/nv-p2p-mock
}

# exchange_with_linux DRIVE NSID DRIVER [ARGUMENT...]: compare_with_linux for our own driver. The
# arguments are for nvm-cuda-bench, which reads; the CPU's queue pair writes.
exchange_with_linux() {
    local drive=$1 nsid=$2 driver=$3
    head -c 1M /dev/urandom >from-linux
    head -c 1M /dev/urandom >from-us

    give_to_linux "$drive" "$nsid"
    dd if=from-linux of="$DISK" bs=1M oflag=direct status=none
    nvm-ctl bind --driver="$driver" "$drive"
    bench --ctrl="$drive" --namespace="$nsid" --threads=8 --chunks=2 --io-size=64K --output=read "${@:4}"
    cmp from-linux read
    guest-write "$drive" "$nsid" from-us
    nvm-ctl unbind "$drive"
    wait_until 20 find_disk "$drive" "$nsid"
    dd if="$DISK" of=read-back bs=1M count=1 iflag=direct status=none
    cmp from-us read-back
    expect_no_pins
}

# start_bench DRIVE [ARGUMENT...]: sets HOLDER to a benchmark that is reading.
start_bench() {
    rm -f holder.out
    nvm-cuda-bench --gpu=cpu --duration=60s --ctrl="$1" "${@:2}" 2>holder.out &
    HOLDER=$!
    wait_until 20 grep -qs ^Queues holder.out
    sleep 0.3
}

# start_holder SCENARIO: starts kmod-check on NODE, sets HOLDER, and waits until it has I/O going.
start_holder() {
    rm -f holder.out
    kmod-check "$1" "$NODE" >holder.out &
    HOLDER=$!
    wait_until 20 holds holder.out ready
}

# QEMU 7.2 can crash if a controller is reset just after a doorbell, before it has fetched the
# commands. The guest's timers run in the loop that fetches them, so any sleep is long enough.
pause_holder() {
    kill -STOP "$HOLDER"
    sleep 0.02
}

# On DRIVE_SLOW, the commands that QEMU has fetched are still in flight at the kill.
kill_holder() {
    local status=0
    pause_holder
    kill -KILL "$HOLDER"
    wait "$HOLDER" 2>/dev/null || status=$?
    ((status == 137)) || fail "the holder ended by itself, with status $status"
}
