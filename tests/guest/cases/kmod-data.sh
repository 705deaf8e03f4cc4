# shellcheck shell=bash
# What Linux's driver writes reads back through the module, and the reverse, on each kind of drive.
# guests: 6.1-noiommu 6.12-iommu

load_modules
compare_with_linux "$DRIVE_PLAIN" 1 host
compare_with_linux "$DRIVE_PLAIN" 1 gpu
compare_with_linux "$DRIVE_4K" 1 gpu
compare_with_linux "$DRIVE_SMALL" 1 host
compare_with_linux "$DRIVE_SPARSE" 5 host
compare_with_linux "$DRIVE_SPARSE" 7 gpu
