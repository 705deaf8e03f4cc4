#!/bin/bash
# Runs in the guest of scripts/test-boot.sh. Each boot runs the stage that its argument names.
set -Eeuo pipefail
cd /checkout

MODULES=/checkout
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
trap 'echo "failed: $BASH_COMMAND" && print_callers && journalctl -b --no-pager -n 60' ERR

# from_the_docs LANGUAGE STEP: the code in that step of docs/sharing.md.
from_the_docs() {
    sed -n "/^$2\\. /,/^$(($2 + 1))\\. /p" docs/sharing.md | sed -n "/^   \`\`\`$1\$/,/^   \`\`\`\$/{/\`/!s/^   //p}"
}

# The guest has no Rust, so the host has built the tool.
cargo() {
    [[ $* == "build --release -p nvm-gpu-tools --features export" ]]
}

# A drive with Linux's driver, whose first partition has a file and is mounted on /data.
make_data() {
    echo , | sfdisk --quiet /dev/nvme0n1
    udevadm settle
    mkfs.ext4 -q /dev/nvme0n1p1
    mkdir /data
    mount /dev/nvme0n1p1 /data
    head -c 1M /dev/urandom | tee /root/file >/data/file
}

reads_directly() {
    bench --ctrl=/data/file --path=direct --threads=8 --chunks=2 --io-size=64K --output=copy
    result_is '.path == "direct"'
    cmp /root/file copy
}

# The module that DKMS has installed is of the source in the checkout.
expect_current_module() {
    expect "$(modinfo -F srcversion kmod/libnvm.ko)" modinfo -F srcversion libnvm
}

follow_the_docs() {
    local step
    make_data
    groupadd -g 900 trainers
    for step in 1 2; do eval "$(from_the_docs sh $step)"; done
    from_the_docs fstab 3 | sed "s/UUID/$(findmnt -no UUID /data)/" >/etc/fstab
    eval "$(from_the_docs sh 4)"
    expect /dev/ublkb0p1 findmnt -no SOURCE /data
    cmp /root/file /data/file
    expect_current_module

    # The shutdown must write this out.
    cp /root/file /data/unsynced
    groupdel trainers
    systemctl enable --quiet late-group
}

# All but a little of the memory is taken, and clients come and go while a large file is written.
write_under_pressure() {
    local available writer
    available=$(awk '/^MemAvailable/ { print $2 }' /proc/meminfo)
    mount -t tmpfs -o size=100% none /mnt
    fallocate -l $((available - 100000))K /mnt/taken
    dd if=/dev/zero of=/data/large bs=1M count=1200 conv=fsync status=none &
    writer=$!
    while kill -0 $writer 2>/dev/null; do reads_directly; done
    wait $writer
    umount /mnt
    (($(awk '/^pgsteal_(kswapd|direct)/ { sum += $2 } END { print sum }' /proc/vmstat) > 200000)) ||
        fail "memory was not short"
}

after_a_reboot() {
    wait_until 120 mountpoint -q /data
    expect /dev/ublkb0p1 findmnt -no SOURCE /data
    cmp /root/file /data/unsynced
    if kernel_logged 'EXT4-fs \(ublkb0p1\): recovery' || journalctl -b | grep 'recovering journal'; then
        fail "the export was not unmounted"
    fi
    insmod nv_p2p_mock.ko
    use_peer_bar
    reads_directly
    write_under_pressure
    expect 0 cat "$MOCK/pins"
}

without_the_drive() {
    systemctl is-active --quiet multi-user.target
    expect inactive systemctl show --value --property=ActiveState emergency.service
    expect inactive systemctl show --value --property=ActiveState nvm-serve@0000:05:00.0

    # An upgrade whose version is the same.
    local before
    before=$(modinfo -F srcversion libnvm)
    sed -i 's/BAR0 cannot be mapped/BAR0 is unusable/' kmod/driver.c
    make -C kmod dkms-install
    expect_current_module
    [[ $(modinfo -F srcversion libnvm) != "$before" ]] || fail "the old module is still installed"
}

"$1"
echo "ok $1 ($SECONDS s)"
