# shellcheck shell=bash
# Data arrives although the GPU driver returns BAR addresses that the IOMMU does not map.
# needs: iommu

load_modules
echo 1 >"$MOCK/untranslated"
compare_with_linux "$DRIVE_PLAIN" 1 gpu
