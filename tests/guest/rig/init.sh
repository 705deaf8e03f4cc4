#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: mounts the host's root, and runs the cases inside it.

/bin/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
set -a
# shellcheck source=/dev/null
. /environment
set +a

while read -r module; do insmod "/modules/$module"; done </modules/order
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
ln -s /proc/self/fd /host/dev/fd
ln -s fd/0 /host/dev/stdin
ln -s fd/1 /host/dev/stdout
ln -s fd/2 /host/dev/stderr
mkdir /host/dev/shm

# The kernel starts this when it wants a module, and starts it outside the chroot.
cat >/sbin/modprobe <<EOF
#!/bin/sh
exec /bin/chroot /host /sbin/modprobe $MODPROBE_OPTIONS "\$@"
EOF
chmod +x /sbin/modprobe

# The pulse, by which the host sees that each CPU still takes timer interrupts. The shell opens /dev/null
# for a background job.
ln -s /host/dev/null /dev/null
while taskset 1 sleep 2 && taskset 2 sleep 2; do echo; done >/host/dev/ttyS2 &
pulse=$!

chroot /host /bin/bash "$ROOT/tests/guest/rig/run-cases.sh" </host/dev/null >/host/dev/ttyS1 2>&1
kill $pulse
poweroff -f
