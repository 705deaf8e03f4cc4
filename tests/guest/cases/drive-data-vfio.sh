# shellcheck shell=bash
# What Linux's driver writes, ours reads back through VFIO, and the reverse.
# guests: 6.1-iommu
# needs: iommu

modprobe -a vfio-pci vfio_iommu_type1
exchange_with_linux "$DRIVE_PLAIN" 1 vfio-pci --path=staged
result_is '.drive == "pcie" and .doorbell == "mmio"'
exchange_with_linux "$DRIVE_4K" 1 vfio-pci --path=staged
exchange_with_linux "$DRIVE_SMALL" 1 vfio-pci --path=staged --queues=2
result_is '.commands == 32'
exchange_with_linux "$DRIVE_SPARSE" 7 vfio-pci
