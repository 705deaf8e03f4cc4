# shellcheck shell=bash
# doctor finds the transfer that is broken and no other, and writes nothing.
# guests: 6.12-iommu

# doctor EXIT PATH STATUSES: the statuses of the host's read and of the four transfers.
doctor() {
    local status=0 transfers='"host-read", "doorbell", "command-fetch", "data-write", "completion-write"'
    nvm-ctl doctor --gpu=cpu --ctrl="$DRIVE_4K" --json >result || status=$?
    ((status == $1)) || fail "doctor exited with $status: $(<result)"
    result_is "\"\(.path)\" == \"$2\" and ([.checks[] | select(.name | IN($transfers)).status] | join(\" \")) == \"$3\""
    expect_no_pins
}

# says NAME REGEX
says() {
    result_is "any(.checks[]; .name == \"$1\" and (\"\(.subject) \(.message) \(.help)\" | test(\"$2\")))"
}

give_to_linux "$DRIVE_4K"
dd if=/dev/urandom of="$DISK" bs=64K count=1 oflag=direct status=none
dd if="$DISK" of=before bs=64K count=1 iflag=direct status=none
doctor 1 null "fail skip skip skip skip"
says host-read "nvm-ctl bind $DRIVE_4K"
says helper-module "not loaded"

load_modules
nvm-ctl bind "$DRIVE_4K"
doctor 0 direct "ok ok skip skip skip"
use_peer_bar
doctor 0 direct "ok ok ok ok ok"
says bar1 "$MOCK_GPU 256 MiB"
says route "to GPU $MOCK_GPU through their host bridge"
says iommu "$DRIVE_4K $([[ $IOMMU == on ]] && echo translated || echo behind no IOMMU)"
nvm-ctl doctor --gpu=cpu --ctrl=/dev/libnvm0

NVM_TEST_GPU_DOORBELLS=lost doctor 1 direct "ok fail ok ok ok"
says doorbell "no completion.*relays"
NVM_TEST_GPU_DOORBELLS=refused doctor 0 direct "ok warn ok ok ok"

# soak EXIT STATUSES: those of its routes.
soak() {
    local status=0
    nvm-ctl doctor --gpu=cpu --ctrl="$DRIVE_4K" --soak=1s --json >result || status=$?
    ((status == $1)) || fail "doctor exited with $status: $(<result)"
    result_is "([.soak.routes[].status] | join(\" \")) == \"$2\""
}

soak 0 "ok ok ok ok"
result_is '.hardware.drive.id == "1b36:0010" and all(.soak.routes[]; .doorbell == "mmio")'
if grep -e blocks4k -e "$HOSTNAME" result; then fail "the report names the drive or the host"; fi

echo 1 >"$MOCK/misroute"
soak 1 "fail fail fail ok"
result_is '.soak.options.path == "staged" and (.soak.flags | startswith("--path=staged"))'
result_is '.path == "staged"'
says command-fetch "a command that we did not write"
says data-write "did not arrive"
says completion-write "no completion"
echo 1 >"$MOCK/refuse_peer"
doctor 0 staged "ok ok warn warn warn"

nvm-ctl unbind "$DRIVE_4K"
wait_until 20 find_disk "$DRIVE_4K"
dd if="$DISK" bs=64K count=1 iflag=direct status=none | cmp - before
