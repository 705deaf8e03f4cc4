#!/bin/bash
# Tests what scripts/test-guest.sh does with a guest that stalls.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

said=$(NVM_TEST_STALL_SECONDS=12 scripts/test-guest.sh tests/guest/rig/stalling-case.sh 2>&1) || :
for line in \
    '[6.1-noiommu] running the remaining cases once more' \
    '[6.1-noiommu] ok   stalling-case' \
    '[6.12-noiommu] the guest has stopped making progress' \
    'libnvm_release+0x10/0x20 [libnvm]' \
    'failed: 6.12-noiommu: it stopped making progress' \
    '1 passed, 2 failed'; do
    if [[ $said != *"$line"* ]]; then
        printf '%s\nerror: the rig did not say: %s\n' "$said" "$line" >&2
        exit 1
    fi
done
grep -q LVTT target/guest/6.1-noiommu/first/stalled
echo "the rig runs a stalled guest's cases again, unless our module is in its trace"
