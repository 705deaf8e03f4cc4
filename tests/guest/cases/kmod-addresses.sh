# shellcheck shell=bash
# Bus addresses are contiguous where promised and reach above 4 GiB; mmap fills its page tables.
# guests: 6.1-iommu 6.12-noiommu

load_modules
give_to_libnvm "$DRIVE_PLAIN"
read -r start end _ <"$PCI/$DRIVE_PLAIN/resource"
expect "$DRIVE_PLAIN bar0=$((end - start + 1)) gpu=1 gpu-driver=1 iommu=$IOMMU" kmod-check info "$NODE"

echo 1 >/proc/sys/vm/nr_hugepages
kmod-check addresses "$NODE"
echo 0 >/proc/sys/vm/nr_hugepages
expect_no_pins
