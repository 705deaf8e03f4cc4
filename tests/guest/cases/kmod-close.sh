# shellcheck shell=bash
# With reads in flight: closing and unmapping in every order, and stopping DMA on request.
# guests: 6.1-noiommu 6.12-iommu

load_modules
give_to_libnvm "$DRIVE_SLOW"
kmod-check close-orders "$NODE"
kmod-check stop-dma "$NODE"
expect_no_pins
