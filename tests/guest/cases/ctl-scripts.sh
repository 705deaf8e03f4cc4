# shellcheck shell=bash
# insmod.sh, rmmod.sh, bind and unbind can be run twice, and give a drive back to the driver it had.
# guests: 6.1-noiommu 6.12-iommu

is_with_linux() {
    bound_to "$1" nvme
    holds "$PCI/$1/driver_override" "(null)"
    wait_until 20 find_disk "$1"
}

copy_scripts
expect_failure "neither built nor installed.*make -C kmod" scripts/insmod.sh
ln -s "$MODULES/kmod" kmod
expect_failure "not loaded.*insmod.sh" nvm-ctl bind "$DRIVE_PLAIN"

offer "$DRIVE_SMALL" none
for _ in 1 2; do
    scripts/insmod.sh num_ctrls=2 "${DRIVE_PLAIN#0000:}" "$DRIVE_SMALL"
    bound_to "$DRIVE_PLAIN" "libnvm helper"
    bound_to "$DRIVE_SMALL" "libnvm helper"
done
# The module refuses a third drive, which goes back.
expect_failure "did not take it" scripts/insmod.sh "$DRIVE_4K"
is_with_linux "$DRIVE_4K"

exec 3<>/dev/libnvm0
expect_failure "open in process $BASHPID" scripts/rmmod.sh
exec 3>&-
for _ in 1 2; do
    scripts/rmmod.sh
    [[ ! -d /sys/module/libnvm && ! -e $PCI/$DRIVE_SMALL/driver ]]
    holds "$PCI/$DRIVE_SMALL/driver_override" none
    is_with_linux "$DRIVE_PLAIN"
done

# After a plain rmmod, too.
scripts/insmod.sh "$DRIVE_PLAIN"
rmmod libnvm
scripts/rmmod.sh
is_with_linux "$DRIVE_PLAIN"

modprobe -a vfio-pci vfio_iommu_type1
if [[ $IOMMU == on ]]; then
    give_to_vfio "$DRIVE_4K"
    nvm-ctl bind --driver=vfio-pci "$DRIVE_PLAIN"
    scripts/insmod.sh "$DRIVE_PLAIN" "$DRIVE_4K"
    for _ in 1 2; do
        nvm-ctl unbind "$DRIVE_PLAIN" "$DRIVE_4K"
        bound_to "$DRIVE_4K" vfio-pci
        is_with_linux "$DRIVE_PLAIN"
    done
    scripts/rmmod.sh
else
    expect_failure "VFIO needs an IOMMU" nvm-ctl bind --driver=vfio-pci "$DRIVE_PLAIN"
fi

# Loaded before nvme, the module takes no drive, and nvme then gets them all.
give_to_linux "$DRIVE_SMALL"
give_to_linux "$DRIVE_4K"
rmmod nvme
scripts/insmod.sh
nvm-ctl list --json >result
result_is ".drives | length == ${#DRIVES[@]} and all(.driver == null)"
modprobe nvme
for drive in "${DRIVES[@]}"; do wait_until 20 bound_to "$drive" nvme; done
