# shellcheck shell=bash
# The module takes only NVMe drives that are named to it, even when it is loaded before nvme.
# guests: 6.1-noiommu 6.12-iommu

holds_no_drive() {
    ! compgen -G "/sys/bus/pci/drivers/libnvm helper/0000:*" && ! compgen -G "/dev/libnvm*"
}

expect "" modinfo -F alias "$LIBNVM_KO"
for drive in "${DRIVES[@]}"; do offer "$drive" none; done
rmmod nvme
for drive in "${DRIVES[@]}"; do echo >"$PCI/$drive/driver_override"; done

insmod "$LIBNVM_KO" num_ctrls=2
holds_no_drive
echo "$(<"$PCI/$DRIVE_PLAIN/vendor") $(<"$PCI/$DRIVE_PLAIN/device") ffffffff ffffffff 0 0" \
    >"/sys/bus/pci/drivers/libnvm helper/new_id"
holds_no_drive
offer "$DECOY" "libnvm helper"
echo >"$PCI/$DECOY/driver_override"
holds_no_drive

rmmod libnvm
insmod "$LIBNVM_KO" num_ctrls=2
modprobe nvme
for drive in "${DRIVES[@]}"; do wait_until 20 bound_to "$drive" nvme; done

give_to_libnvm "$DRIVE_PLAIN"
give_to_libnvm "$DRIVE_4K"
[[ $NODE == /dev/libnvm1 ]]
offer "$DRIVE_WIDE" "libnvm helper"
[[ ! -e $PCI/$DRIVE_WIDE/driver ]]
unbind "$DRIVE_PLAIN"
give_to_libnvm "$DRIVE_WIDE"
[[ $NODE == /dev/libnvm0 ]]
kmod-check round-trip "$NODE" host
