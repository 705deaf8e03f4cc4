# shellcheck shell=bash
# What Linux's driver writes, ours reads back through the module, and the reverse.
# guests: 6.1-iommu 6.12-noiommu

load_modules
exchange_with_linux "$DRIVE_PLAIN" 1 libnvm
result_is '.drive == "pcie" and .initiator == "cpu" and .doorbell == "mmio"'
grep -q "no peer DMA" summary

use_peer_bar
exchange_with_linux "$DRIVE_4K" 1 libnvm --path=direct
exchange_with_linux "$DRIVE_SMALL" 1 libnvm --path=direct --queues=2
result_is ".commands == $(($(getconf PAGESIZE) == 65536 ? 16 : 32))"
exchange_with_linux "$DRIVE_SPARSE" 5 libnvm --path=staged
