# shellcheck shell=bash
# The export repeats a command that has failed, so Linux sees a lasting media error and no passing one.
# guests: 6.12-noiommu

modprobe ublk_drv
load_modules
give_to_libnvm "$DRIVE_FAULTY"

# Only the first reads of blocks 100000 and 110000 fail.
read_block=(nvm-ctl read --ctrl="$NODE" --offset=$((100000 * 512)) --length=512 -o copy)
expect_failure "unrecovered read error" "${read_block[@]}"
"${read_block[@]}"

start_server "$DRIVE_FAULTY" --export
fio --name=passing --filename="$EXPORT" --direct=1 --rw=read --bs=64k --offset=52M --size=4M >/dev/null
expect_failure "Input/output error" dd if="$EXPORT" iflag=direct bs=512 skip=40000 count=1 of=copy
stop_server
expect_no_pins
