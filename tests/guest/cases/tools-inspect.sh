# shellcheck shell=bash
# identify, smart and errors agree with nvme-cli, field by field.
# guests: 6.12-noiommu

# agrees FILTER FILE COUNT: the result has COUNT fields there, each as in nvme-cli's FILE. That pads
# text with spaces, and prints some numbers as text.
agrees() {
    local differences
    # shellcheck disable=SC2016 # These are jq's variables.
    differences=$(jq -c --slurpfile theirs "$2" --argjson count "$3" "$1"' | to_entries
        | def plain: tostring | sub(" +$"; "");
        if length != $count then "\(length) fields" else
        .[] | .theirs = $theirs[0][.key] | select((.value | plain) != (.theirs | plain)) end' result)
    [[ -z $differences ]] || fail "$1 differs from nvme-cli: $differences"
}

insmod "$LIBNVM_KO"
give_to_linux "$DRIVE_SPARSE" 5
device=${DISK%n*}
head -c 1M /dev/zero | dd of="$DISK" bs=128K iflag=fullblock oflag=direct status=none
nvme id-ctrl "$device" -o json >controller
for nsid in 2 5 7; do nvme id-ns "$device" -n "$nsid" -o json >"namespace$nsid"; done
nvme smart-log "$device" -o json >smart
nvme error-log "$device" -o json >errors

give_to_libnvm "$DRIVE_SPARSE"
nvm-ctl identify --ctrl="$NODE" --json >result
result_is '.drive == "pcie" and .queues == 64 and [.namespaces[].nsid] == [2, 5, 7]'
agrees .controller controller 39
for nsid in 2 5 7; do
    agrees ".namespaces[] | select(.nsid == $nsid) | del(.nsid)" "namespace$nsid" 18
done
nvm-ctl identify --ctrl="$NODE" --ns=5 >text
grep -qx "Serial Number           : sparse" text
grep -qx "Logical block size      : 4096 bytes" text
expect_failure "no active namespace 1.*2, 5, 7" nvm-ctl identify --ctrl="$NODE" --ns=1

nvm-ctl smart --ctrl="$NODE" --json >result
agrees .smart smart 21
result_is '.smart.data_units_written > 0 and .smart.host_write_commands >= 8'
nvm-ctl smart --ctrl="$NODE" >text
grep -qx "Temperature             : 50 °C" text

# QEMU's log is always empty.
nvm-ctl errors --ctrl="$NODE" --json >result
result_is "(.errors | length) == $(jq '[.errors[] | select(.error_count > 0)] | length' errors)"
expect "$NODE has logged no error." nvm-ctl errors --ctrl="$NODE"
expect_no_pins
