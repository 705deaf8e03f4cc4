# shellcheck shell=bash
# Bad arguments and failed pins get errors and leave nothing; libnvm's requests move data.
# guests: 6.1-noiommu 6.12-iommu

load_modules
give_to_libnvm "$DRIVE_PLAIN"
kmod-check bad-arguments "$NODE"
kmod-check failed-pins "$NODE"
kmod-check legacy "$NODE"
kmod-check pin-rounds "$NODE"
expect_no_pins
