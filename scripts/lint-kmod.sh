#!/bin/bash
# Runs checkpatch, sparse and the compiler's extra warnings on kmod/ and its ABI header.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

# shellcheck source=tests/guest/rig/packages.sh
source "$ROOT/tests/guest/rig/packages.sh"
# shellcheck source=tests/guest/rig/build.sh
source "$ROOT/tests/guest/rig/build.sh"

# The newest series whose headers Debian 12's sparse can read.
SERIES=6.1

# Only the kernel's source package has checkpatch.
fill_checkpatch() {
    unpack "linux-source-$SERIES" "$1" --wildcards '*/linux-source-*.tar.xz' --transform 's|.*/||'
    xz -dc -T0 "$1"/*.tar.xz | tar -x -C "$1" --wildcards --transform 's|.*/||' \
        '*/scripts/'{checkpatch.pl,spelling.txt,const_structs.checkpatch}
    rm "$1"/*.tar.xz
}

install_packages gcc make libelf1 kmod xz-utils perl sparse
fetch_build_trees "$SERIES"
cached checkpatch fill_checkpatch

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
copy_module_sources "$copy"
cd "$copy"

# ENOTSUPP is what NVIDIA's driver returns. A mutex is described in its structure's kernel-doc.
checkpatch=(perl "$CACHE/checkpatch/checkpatch.pl" --no-tree --strict --terse --show-types --file
    --ignore "ENOTSUPP,UNCOMMENTED_DEFINITION")
"${checkpatch[@]}" kmod/*.[ch] include/nvm/ioctl.h
# The mock fills NVIDIA's structures, whose fields have NVIDIA's names.
"${checkpatch[@]}" --ignore CAMELCASE kmod/test/*.[ch]

# The ABI has no implicit padding.
gcc -Wall -Wextra -Wpadded -Werror -fsyntax-only -x c include/nvm/ioctl.h

# sparse reports without failing, so any output is a failure. The object that holds NVIDIA's files is
# built beforehand, without it.
findings=$({
    kernel_make "$SERIES" kmod C=1 W=1 &&
        kernel_make "$SERIES" kmod C=1 W=1 NO_GPU=1 &&
        kernel_make "$SERIES" kmod/test W=1 nvidia.o &&
        kernel_make "$SERIES" kmod/test C=1 W=1
} 2>&1) || findings+=$'\nthe build failed'
[[ -z $findings ]] || die "$findings"
echo "kmod: checkpatch and sparse found nothing"
