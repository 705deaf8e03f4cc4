# shellcheck shell=bash
# insmod.sh and doctor name a refused signature, and lockdown. Neither can be undone, so the name of
# this case sorts last.
# guests: 6.12-iommu

signing_is() {
    nvm-ctl doctor --json >result
    result_is ".checks[] | select(.name == \"module-signing\") | \"\(.status) \(.message)\" | test(\"$1\")"
}

copy_scripts
ln -s "$MODULES/kmod" kmod
mount -t securityfs securityfs /sys/kernel/security
signing_is "^ok"

echo 1 >/sys/module/module/parameters/sig_enforce
expect_failure "kernel refuses a module without a trusted signature.*Secure Boot" scripts/insmod.sh
signing_is "^warn the kernel loads only signed"

echo integrity >/sys/kernel/security/lockdown
expect_failure "locked down.*Secure Boot" scripts/insmod.sh
signing_is "^warn .*locked down"

# VFIO is still open, and since sysfs is not, its doorbells are relayed.
if [[ $IOMMU == on ]]; then
    modprobe -a vfio-pci vfio_iommu_type1
    exchange_with_linux "$DRIVE_PLAIN" 1 vfio-pci --path=staged
    result_is '.doorbell == "relayed"'
fi
