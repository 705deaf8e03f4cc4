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
guest_root=/host$SYSTEM
for folder in $SHARED; do mount --bind "/host$folder" "$guest_root$folder"; done
mount -t proc proc "$guest_root/proc"
mount -t sysfs sysfs "$guest_root/sys"
mount -t devtmpfs devtmpfs "$guest_root/dev"
mount -t tmpfs tmpfs "$guest_root/run"
ln -s /proc/self/fd "$guest_root/dev/fd"
ln -s fd/0 "$guest_root/dev/stdin"
ln -s fd/1 "$guest_root/dev/stdout"
ln -s fd/2 "$guest_root/dev/stderr"
mkdir "$guest_root/dev/shm"

# The kernel starts this when it wants a module, and starts it outside the chroot.
cat >/sbin/modprobe <<EOF
#!/bin/sh
exec /bin/chroot $guest_root /sbin/modprobe $MODPROBE_OPTIONS "\$@"
EOF
chmod +x /sbin/modprobe

# The pulse, by which the host sees that each CPU still takes timer interrupts. The shell opens /dev/null
# for a background job.
ln -s "$guest_root/dev/null" /dev/null
while taskset 1 sleep 2 && taskset 2 sleep 2; do echo; done >"$guest_root/dev/$PULSE_PORT" &
pulse=$!

chroot "$guest_root" /bin/bash "$ROOT/tests/guest/rig/run-cases.sh" <"$guest_root/dev/null" >"$guest_root/dev/$OUTPUT_PORT" 2>&1
kill $pulse
poweroff -f
