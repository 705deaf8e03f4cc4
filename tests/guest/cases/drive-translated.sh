# shellcheck shell=bash
# A GPU in a translating domain is never given the doorbells, and still gets peer DMA.
# guests: 6.1-iommu
# needs: iommu

GPU_DOMAIN=DMA load_modules
use_peer_bar
export NVM_TEST_GPU_DOORBELLS=forbidden
exchange_with_linux "$DRIVE_PLAIN" 1 libnvm
result_is '.path == "direct" and .doorbell == "relayed"'
grep -q "^Path .*the IOMMU translates" summary || fail "it gives no reason: $(<summary)"

give_to_libnvm "$DRIVE_PLAIN"
bench --ctrl="$NODE" --path=direct --rw=write --force --verify --threads=64 --chunks=4
result_is '.verified and .doorbell == "relayed"'
bench --ctrl="$NODE" --path=staged --verify --threads=64 --chunks=4
result_is '.verified and .doorbell == "relayed"'

nvm-ctl doctor --gpu=cpu --ctrl="$NODE" --json >result
result_is '.path == "direct" and any(.checks[]; .name == "doorbell" and .status == "warn")'
expect_no_pins
