# shellcheck shell=bash
# Who may use a server, what a lent file may do, and what cannot be served.
# guests: 6.1-iommu

# as_user GROUPS COMMAND...
as_user() {
    setpriv --reuid=65534 --regid=65534 --groups="$1" "${@:2}"
}

load_modules
give_to_libnvm "$DRIVE_PLAIN"
kmod-check lending "$NODE"
expect_failure "modprobe ublk_drv" nvm-ctl serve --export "$NODE"

# The tools may lie where only root can reach them.
cp "$(command -v nvm-ctl)" .
start_server "$DRIVE_PLAIN" --group=4242
as_user 4242 ./nvm-ctl read --ctrl="$DRIVE_PLAIN" --length=4K --output=/dev/null
expect_failure "Permission denied.*--group" as_user 7 ./nvm-ctl smart --ctrl="$DRIVE_PLAIN"
chmod 666 /run/nvm-gpu/*.sock
expect_failure "does not admit user 65534" as_user 7 ./nvm-ctl smart --ctrl="$DRIVE_PLAIN"

# A client that is stopped keeps a new server from lending its doorbells to others.
start_bench "$DRIVE_PLAIN"
kill -STOP "$HOLDER"
stop_server
expect_failure "a client of a server that has ended" nvm-ctl serve "$DRIVE_PLAIN"
kill_holder
expect_no_pins

give_to_vfio "$DRIVE_PLAIN"
expect_failure "VFIO gives a drive to one process" nvm-ctl serve "$DRIVE_PLAIN"
