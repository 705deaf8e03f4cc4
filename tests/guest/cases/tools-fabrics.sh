# shellcheck shell=bash
# Remote drives, through the kernel's NVMe/TCP host and its own target on the guest's loopback.
# guests: 6.12-noiommu

TARGET=/sys/kernel/config/nvmet
NAMES=(nqn.2014-08.org.example:one nqn.2014-08.org.example:two)

# export_disk NQN DISK
export_disk() {
    local subsystem=$TARGET/subsystems/$1
    mkdir "$subsystem" "$subsystem/namespaces/1"
    echo 1 >"$subsystem/attr_allow_any_host"
    echo "${1##*:}" >"$subsystem/attr_serial"
    echo -n "$2" >"$subsystem/namespaces/1/device_path"
    echo 1 >"$subsystem/namespaces/1/enable"
    ln -s "$subsystem" "$TARGET/ports/1/subsystems/"
}

find_remote() {
    local block
    for block in /sys/block/nvme*; do
        REMOTE=/dev/${block##*/}
        [[ -b $REMOTE ]] && holds "$block/device/subsysnqn" "$1" && return
    done
    return 1
}

# connect NQN: also sets REMOTE to its block device.
connect() {
    nvme connect --transport=tcp --traddr=127.0.0.1 --trsvcid=4420 --nqn="$1" \
        --hostnqn=nqn.2014-08.org.example:host >/dev/null
    wait_until 20 find_remote "$1"
}

disconnect() {
    local name
    for name in "${NAMES[@]}"; do nvme disconnect --nqn="$name" >/dev/null; done
}

# The target holds its disks, which later cases need.
take_down() {
    disconnect
    rm -f "$TARGET"/ports/1/subsystems/*
    rmdir "$TARGET"/ports/1 "$TARGET"/subsystems/*/namespaces/1 "$TARGET"/subsystems/*
}

modprobe -a nvmet-tcp nvme-tcp
mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
busybox ip link set lo up
mkdir "$TARGET/ports/1"
trap take_down EXIT
for setting in trtype=tcp adrfam=ipv4 traddr=127.0.0.1 trsvcid=4420; do
    echo "${setting#*=}" >"$TARGET/ports/1/addr_${setting%=*}"
done
give_to_linux "$DRIVE_WIDE"
export_disk "${NAMES[1]}" "$DISK"
give_to_linux "$DRIVE_PLAIN"
export_disk "${NAMES[0]}" "$DISK"

head -c 1M /dev/urandom >data
connect "${NAMES[0]}"
first=$REMOTE
nvm-ctl write --ctrl="$first" --input=data --force
dd if="$DISK" bs=1M count=1 iflag=direct status=none | cmp - data
bench --ctrl="$first" --engine=io_uring --threads=32 --chunks=8 --output=copy
result_is '.drive == "file" and .engine == "io_uring" and .commands == 256'
cmp data copy

# A stripe of two remote drives is found again when they are connected in the other order.
connect "${NAMES[1]}"
nvm-ctl stripe --ctrl="$first" --ctrl="$REMOTE" --unit=64K --output=list
expect one,two jq -r '[.members[].serial] | join(",")' list
nvm-ctl write --ctrl=stripe:list --input=data --force
disconnect
connect "${NAMES[1]}"
expect "$first" echo "$REMOTE"
expect_failure "serial number one is missing" nvm-ctl verify --ctrl=stripe:list --input=data
connect "${NAMES[0]}"
bench --ctrl=stripe:list --engine=io_uring --threads=32 --chunks=8 --output=copy
result_is '[.members[].commands] == [128, 128]'
cmp data copy
