# shellcheck shell=bash
# Twenty rounds of loading, I/O and unloading leave nothing behind; so do the Makefile's targets.
# guests: 6.1-iommu 6.12-noiommu

load_modules
give_to_libnvm "$DRIVE_PLAIN"
for _ in {1..20}; do
    kmod-check round-trip "$NODE" gpu
    rmmod libnvm
    [[ ! -e $NODE ]]
    insmod "$LIBNVM_KO"
done
expect_no_pins

make -s -C "$MODULES/kmod" reload PARAMS=num_ctrls=3
holds /sys/module/libnvm/parameters/num_ctrls 3
make -s -C "$MODULES/kmod" unload
[[ ! -d /sys/module/libnvm ]]
make -s -C "$MODULES/kmod" unload load
compare_with_linux "$DRIVE_PLAIN" 1 host
