# shellcheck shell=bash
# Twenty rounds of insmod.sh, a direct read and rmmod.sh leave no pin, and the drive works.
# guests: 6.1-noiommu
# timeout: 360

copy_scripts
ln -s "$MODULES/kmod" kmod
insmod "$MOCK_KO"
use_peer_bar
for _ in {1..20}; do
    scripts/insmod.sh "$DRIVE_PLAIN"
    bench --ctrl=/dev/libnvm0 --path=direct --ordering=read --chunks=1
    scripts/rmmod.sh
    bound_to "$DRIVE_PLAIN" nvme
done
# Each run maps and unmaps two rings and three buffers in the BAR.
(($(<"$MOCK/live_unpins") >= 100))
expect_no_pins
scripts/insmod.sh
exchange_with_linux "$DRIVE_PLAIN" 1 libnvm --path=direct
