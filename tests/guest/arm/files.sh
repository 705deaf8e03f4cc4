# shellcheck shell=bash
# The Rust tests of files and pins, on ext4.
# guests: arm*-noiommu
# timeout: 3600

modprobe -a virtio_blk ext4
wait_until 20 test -b /dev/vda
mkfs.ext4 -qF /dev/vda
mount /dev/vda /var/tmp
built=$ROOT/target/guest/arm
status=0
"$built/test-nvm_gpu" --quiet file:: nvme:: || status=$?
"$built/test-nvm_gpu_tests" --quiet files:: api:: || status=$?
umount /var/tmp
exit $status
