# shellcheck shell=bash
# A module that was built with no NVIDIA source keeps its promises through NVIDIA's dma-buf exporter.
# guests: 6.1-noiommu 6.12-iommu
# timeout: 300

export LIBNVM_KO=$MODULES/libnvm-no-gpu.ko
export BY_DMA_BUF=1

# again CASE: that case, with every pin of GPU memory a dma-buf.
again() {
    # shellcheck source=/dev/null
    source "$ROOT/tests/guest/cases/$1.sh"
    rmmod libnvm nv_p2p_mock
}

again kmod-kill
again kmod-removal
[[ $IOMMU == off ]] || again kmod-untranslated

load_modules
compare_with_linux "$DRIVE_4K" 1 gpu
give_to_libnvm "$DRIVE_SLOW"
kmod-check bad-imports "$NODE"
with refuse_peer 1 expect EREMOTEIO kmod-check pin "$NODE" gpu 256
with bar_limit 65536 expect EREMOTEIO kmod-check pin "$NODE" gpu 256
expect_no_pins

# The exporter cannot go while the drive may write its memory.
unpins_of_an_open_drive=$(<"$MOCK/live_unpins")
start_holder keep-reading
expect_failure "in use" rmmod nv_p2p_mock
kill_holder
expect_no_pins
holds "$MOCK/live_unpins" "$unpins_of_an_open_drive"
rmmod nv_p2p_mock
