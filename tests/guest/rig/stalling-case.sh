# shellcheck shell=bash
# For scripts/test-rig.sh: the first guest stops, under Linux 6.12 after a trace that names our module.
# guests: *-noiommu

if ((ATTEMPT == 1)); then
    [[ $GUEST != 6.12-* ]] || echo '<1> libnvm_release+0x10/0x20 [libnvm]' >/dev/kmsg
    kill -STOP -1 "$BASHPID"
fi
