# shellcheck shell=bash
# The module loads with or without a GPU driver, and each way that one can fail has its own error.
# guests: 6.1-noiommu 6.12-iommu

has_features() {
    [[ $(kmod-check info "$NODE") == *" $1 "* ]] || fail "the features are not $1"
}

# pin_with SWITCH VALUE ERRNO
pin_with() {
    local before
    before=$(<"$MOCK/$1")
    echo "$2" >"$MOCK/$1"
    expect "$3" kmod-check pin "$NODE" gpu 256
    expect_no_pins
    echo "$before" >"$MOCK/$1"
}

insmod "$MODULES/libnvm-no-gpu.ko"
give_to_libnvm "$DRIVE_PLAIN"
has_features "gpu=0 gpu-driver=0"
expect ENOPKG kmod-check pin "$NODE" gpu 64
kmod-check round-trip "$NODE" host
rmmod libnvm

insmod "$LIBNVM_KO"
has_features "gpu=1 gpu-driver=0"
expect ENXIO kmod-check pin "$NODE" gpu 64
kmod-check round-trip "$NODE" host

insmod "$MODULES/nv_p2p_mock-no-persistent.ko"
has_features "gpu=1 gpu-driver=0"
expect EOPNOTSUPP kmod-check pin "$NODE" gpu 64
rmmod nv_p2p_mock

insmod "$MOCK_KO"
has_features "gpu=1 gpu-driver=1"
pin_with bar_limit $((192 * 1024)) ENOSPC
pin_with bar_limit $((256 * 1024)) OK
pin_with refuse_pin 1 EOPNOTSUPP
pin_with refuse_peer 1 EOPNOTSUPP
pin_with table_version 0x10001 EPROTO
pin_with table_version 0x30000 EPROTO
for version in 0x10002 0x20000; do
    echo "$version" >"$MOCK/table_version"
    kmod-check round-trip "$NODE" gpu
done
expect_no_pins
