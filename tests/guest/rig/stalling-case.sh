# shellcheck shell=bash
# For scripts/test-rig.sh: the first guest stops, under Linux 6.12 after a trace that names our module.
# guests: *-noiommu

if ((ATTEMPT == 1)); then
    # Time for a pulse, without which the rig would take the guest to be booting still.
    sleep 5
    [[ -s $ROOT/target/guest/$GUEST/pulse ]] || fail "there is no pulse"
    [[ $GUEST != 6.12-* ]] || echo '<1> libnvm_release+0x10/0x20 [libnvm]' >/dev/kmsg
    kill -STOP -1 "$BASHPID"
fi
