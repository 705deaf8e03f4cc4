# shellcheck shell=bash
# Who may open a drive, and how much they may pin.
# guests: 6.1-iommu 6.12-noiommu

without() {
    setpriv --bounding-set "-$1" "${@:2}"
}

load_modules
give_to_libnvm "$DRIVE_PLAIN"
expect 600 stat -c %a "$NODE"
kmod-check exclusive "$NODE"

expect EPERM without sys_rawio kmod-check open "$NODE"
echo 1 >/sys/module/libnvm/parameters/unprivileged
without sys_rawio kmod-check round-trip "$NODE" host

without ipc_lock kmod-check memlock "$NODE"
ulimit -l 64
expect EDQUOT without ipc_lock kmod-check pin "$NODE" host 128
expect OK kmod-check pin "$NODE" host 128
expect_no_pins
