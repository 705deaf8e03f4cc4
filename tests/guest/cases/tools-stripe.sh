# shellcheck shell=bash
# Two drives as one, and a manifest that finds them again after their numbers have changed.
# guests: 6.12-iommu

# unit_is DISK UNIT EXPECTED: the drive's own unit holds that unit of "data".
unit_is() {
    cmp <(dd if="$1" bs=128K skip="$2" count=1 iflag=direct status=none) \
        <(dd if=data bs=128K skip="$3" count=1 status=none)
}

load_modules
give_to_libnvm "$DRIVE_PLAIN"
first=$NODE
give_to_libnvm "$DRIVE_SMALL"
both=(--ctrl="$first" --ctrl="$NODE")
nvm-ctl fill "${both[@]}" --length=4M --force
nvm-ctl verify "${both[@]}" --length=4M --json >result
result_is '.drive == "pcie" and .verified and [.members[].bytes] == [2097152, 2097152]'
expect_failure "block 0, from its byte 0" nvm-ctl verify --ctrl="$NODE" --ctrl="$first" --length=4M
expect_failure "is repeated" nvm-ctl verify --ctrl="$first" --ctrl="$DRIVE_PLAIN"

# Each drive has its own bus addresses for the rings, the lists and the data.
load=(--threads=32 --chunks=2 --io-size=48K --verify)
bench "${both[@]}" "${load[@]}" --path=staged
result_is '.doorbell == "mmio" and all(.members[]; .commands > 50)'
(use_peer_bar && bench "${both[@]}" "${load[@]}" --path=direct --ordering=read)
result_is '.path == "direct" and .ordering_commands > 1'

head -c 1M /dev/urandom >data
nvm-ctl stripe "${both[@]}" --output=list
expect plain,small jq -r '[.members[].serial] | join(",")' list
nvm-ctl write --ctrl=stripe:list --input=data --force

# The nodes change places, and the addresses in the manifest are wrong too.
unbind "$DRIVE_PLAIN"
unbind "$DRIVE_SMALL"
give_to_libnvm "$DRIVE_SMALL"
expect "$first" echo "$NODE"
expect_failure "serial number plain is missing" nvm-ctl verify --ctrl=stripe:list --input=data
give_to_vfio "$DRIVE_PLAIN"
jq '[.members[].address] as [$a, $b] | .members[0].address = $b | .members[1].address = $a' list >moved
nvm-ctl verify --ctrl=stripe:moved --input=data
bench --ctrl=stripe:moved --threads=8 --chunks=2 --io-size=64K --output=copy
cmp data copy

# Linux's driver sees the documented mapping, and the same manifest opens its block devices.
give_to_linux "$DRIVE_PLAIN"
unit_is "$DISK" 1 2
expect_failure "of the kind pcie" nvm-ctl verify --ctrl=stripe:list --input=data
give_to_linux "$DRIVE_SMALL"
unit_is "$DISK" 3 7
nvm-ctl verify --ctrl=stripe:list --input=data
expect_no_pins
