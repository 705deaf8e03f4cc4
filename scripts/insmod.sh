#!/bin/bash
# Loads the helper module, unless it is loaded, and gives it the drives that are named.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
PATH=$ROOT/target/release:$PATH:/usr/sbin:/sbin:$ROOT/target/debug

usage() {
    cat <<EOF
usage: scripts/insmod.sh [PARAMETER=VALUE]... [DRIVE]...

Loads kmod/libnvm.ko, or else the installed module, and binds each DRIVE: a PCI address such as
05:00.0, or a node such as /dev/nvme1n1. A drive that is in use is refused. scripts/rmmod.sh undoes it.
EOF
}

# die CAUSE REMEDY
die() {
    printf 'error: %s\nhelp: %s\n' "$1" "$2" >&2
    exit 1
}

# explain MESSAGE: turns the loader's message into a cause and a remedy.
explain() {
    local sign="sign it and enrol the key, as docs/kernel-module.md describes under Secure Boot"
    if grep -qsE '\[(integrity|confidentiality)\]' /sys/kernel/security/lockdown &&
        [[ $1 == *"not permitted"* || $1 == *"Key was rejected"* ]]; then
        die "the kernel is locked down, and refuses a module without a trusted signature" "$sign"
    fi
    case $1 in
        *"Key was rejected"* | *"Required key not available"*)
            die "the kernel refuses a module without a trusted signature" "$sign" ;;
        *"Invalid module format"* | *"Exec format error"*)
            die "the module was not built for Linux $(uname -r)" "run \`make -C kmod clean modules\`" ;;
        *"not permitted"*)
            die "$1" "run as root outside any container; dmesg says if the kernel is locked down" ;;
        *) die "$1" "dmesg has the reason" ;;
    esac
}

load() {
    local loader message
    if [[ -e $ROOT/kmod/libnvm.ko ]]; then
        loader=(insmod "$ROOT/kmod/libnvm.ko")
    elif modinfo libnvm &>/dev/null; then
        loader=(modprobe libnvm)
    else
        die "the module is neither built nor installed" "run \`make -C kmod\`"
    fi
    message=$(LC_ALL=C "${loader[@]}" "${parameters[@]}" 2>&1) || explain "$message"
    echo "loaded libnvm"
}

parameters=() drives=()
for argument; do
    case $argument in
        -h | --help) usage && exit 0 ;;
        -*) usage >&2 && exit 2 ;;
        *=*) parameters+=("$argument") ;;
        *) drives+=("$argument") ;;
    esac
done

((EUID == 0)) || die "only root can load a module" "run it with sudo"
((${#drives[@]} == 0)) || command -v nvm-ctl >/dev/null ||
    die "nvm-ctl is neither built nor on PATH" "run \`cargo build --release\`"

if [[ ! -d /sys/module/libnvm ]]; then
    load
elif [[ ! -e /sys/module/libnvm/parameters/unprivileged ]]; then
    die "libnvm's own module is loaded, and has the same name as ours" "run \`rmmod libnvm\` first"
else
    echo "libnvm is already loaded${parameters[*]:+; it keeps the parameters that it has}"
fi
((${#drives[@]} == 0)) || exec nvm-ctl bind "${drives[@]}"
