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
# A guest with a SYSTEM of its own sees only the SHARED folders of the host's.
root=/host$SYSTEM
for folder in $SHARED; do mount --bind "/host$folder" "$root$folder"; done
mount -t proc proc "$root/proc"
mount -t sysfs sysfs "$root/sys"
mount -t devtmpfs devtmpfs "$root/dev"
mount -t tmpfs tmpfs "$root/run"
ln -s /proc/self/fd "$root/dev/fd"
ln -s fd/0 "$root/dev/stdin"
ln -s fd/1 "$root/dev/stdout"
ln -s fd/2 "$root/dev/stderr"
mkdir "$root/dev/shm"

# The kernel starts this when it wants a module, and starts it outside the chroot.
cat >/sbin/modprobe <<EOF
#!/bin/sh
exec /bin/chroot $root /sbin/modprobe $MODPROBE_OPTIONS "\$@"
EOF
chmod +x /sbin/modprobe

# The pulse, by which the host sees that each CPU still takes timer interrupts. The shell opens /dev/null
# for a background job.
ln -s "$root/dev/null" /dev/null
while taskset 1 sleep 2 && taskset 2 sleep 2; do echo; done >"$root/dev/$PULSE_PORT" &
pulse=$!

chroot "$root" /bin/bash "$ROOT/tests/guest/rig/run-cases.sh" <"$root/dev/null" >"$root/dev/$OUTPUT_PORT" 2>&1
kill $pulse
poweroff -f
