#!/bin/bash
# Gives the helper module's drives back to the drivers that they had, and unloads it.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
PATH=$ROOT/target/release:$PATH:/usr/sbin:/sbin:$ROOT/target/debug

usage() {
    cat <<EOF
usage: scripts/rmmod.sh

Gives each drive of libnvm.ko back to the driver that it had, and unloads the module.
It stops at a drive that is open, and names the process.
EOF
}

# die CAUSE REMEDY
die() {
    printf 'error: %s\nhelp: %s\n' "$1" "$2" >&2
    exit 1
}

case $#:${1:-} in
    0:) ;;
    1:-h | 1:--help) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
esac
((EUID == 0)) || die "only root can unload a module" "run it with sudo"

# By their override, which also finds those that a plain rmmod has left with no driver.
drives=()
while IFS=/ read -r _ _ _ _ _ address _; do
    drives+=("$address")
done < <(grep -lsx 'libnvm helper' /sys/bus/pci/devices/*/driver_override)

if ((${#drives[@]})); then
    command -v nvm-ctl >/dev/null ||
        die "nvm-ctl is neither built nor on PATH" "run \`cargo build --release\`"
    nvm-ctl unbind "${drives[@]}"
fi
if [[ -d /sys/module/libnvm ]]; then
    message=$(rmmod libnvm 2>&1) || die "$message" "end the programs that have /dev/libnvm* open"
    echo "unloaded libnvm"
else
    echo "libnvm is not loaded"
fi
