#!/bin/bash
# Tests the kernel module, and what runs on it, in QEMU guests with Debian's kernels.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
WORK=$ROOT/target/guest
TOOLS=$(cd "$ROOT" && realpath -m "${CARGO_TARGET_DIR:-target}/debug")
GUESTS=(6.1-iommu 6.1-noiommu 6.12-iommu 6.12-noiommu)
BOOT_SECONDS=180
DEFAULT_CASE_SECONDS=90

# shellcheck source=tests/guest/rig/packages.sh
source "$ROOT/tests/guest/rig/packages.sh"
# shellcheck source=tests/guest/rig/build.sh
source "$ROOT/tests/guest/rig/build.sh"
# shellcheck source=tests/guest/rig/machine.sh
source "$ROOT/tests/guest/rig/machine.sh"

usage() {
    cat <<EOF
usage: scripts/test-guest.sh [--guest PATTERN]... [--everywhere] [--list] [--verbose] [CASE]...

Runs the cases in tests/guest/cases/, or those whose names match a CASE pattern.

  --guest PATTERN  only these guests, of: ${GUESTS[*]}
  --everywhere     also in the guests that a case leaves out to save time
  --list           print what would run
  --verbose        print the output of cases that pass, too

Needs Debian 12 on x86-64. Downloads are kept in $CACHE, and logs in target/guest/.
EOF
}

parse_arguments() {
    guest_patterns=() case_patterns=() everywhere=0 list=0 verbose=0
    while (($#)); do
        case $1 in
            --guest=*) guest_patterns+=("${1#*=}") ;;
            --guest)
                (($# > 1)) || { usage >&2 && exit 2; }
                guest_patterns+=("$2")
                shift
                ;;
            --everywhere) everywhere=1 ;;
            --list) list=1 ;;
            --verbose) verbose=1 ;;
            -h | --help) usage && exit 0 ;;
            -*) usage >&2 && exit 2 ;;
            *) case_patterns+=("$1") ;;
        esac
        shift
    done
}

# matches NAME [PATTERN...]: with no pattern, everything matches.
matches() {
    local name=$1 pattern
    shift
    for pattern in "${@:-*}"; do
        # shellcheck disable=SC2053 # It is a pattern.
        [[ $name != $pattern ]] || return 0
    done
    return 1
}

# setting FILE KEY: the value of a case's "# KEY: VALUE" line.
setting() {
    sed -n "s/^# $2: //p" "$1"
}

# Sets plan[GUEST] to a list of NAME:SECONDS, and planned[NAME] for each case in it.
make_plan() {
    local file name guests iommu seconds guest pattern
    declare -gA plan=() planned=()
    for file in "$ROOT"/tests/guest/cases/*.sh; do
        name=$(basename "$file" .sh)
        matches "$name" "${case_patterns[@]}" || continue
        read -ra guests <<<"$(setting "$file" guests)"
        iommu=$(setting "$file" needs)
        seconds=$(setting "$file" timeout)
        for guest in "${GUESTS[@]}"; do
            matches "$guest" "*-${iommu:-*}" || continue
            ((everywhere)) || matches "$guest" "${guests[@]}" || continue
            planned[$name]=1
            matches "$guest" "${guest_patterns[@]}" || continue
            plan[$guest]+="$name:${seconds:-$DEFAULT_CASE_SECONDS} "
        done
        [[ -v planned[$name] ]] || die "the settings of case $name leave it no guest"
    done
    for pattern in "${case_patterns[@]}"; do
        compgen -G "$ROOT/tests/guest/cases/$pattern.sh" >/dev/null || die "no case matches $pattern"
    done
    ((${#plan[@]})) || die "no case runs in the chosen guests; see --list and --everywhere"
}

# write_environment GUEST IOMMU: the variables that init.sh exports to every case.
write_environment() {
    local series=${1%-*}
    cat <<EOF
ROOT='$ROOT'
GUEST=$1
IOMMU=$2
CASES='${plan[$1]}'
VERBOSE=$verbose
MODULES='$WORK/modules-$series'
MODPROBE_OPTIONS='-C /dev/null -d $CACHE/linux-$series'
PATH='$WORK/bin:$TOOLS:$TOOLS/examples':\$PATH
TMPDIR=/run/scratch
HOME=/run/scratch
EOF
}

run_guest() {
    local guest=$1 series=${1%-*} dir=$WORK/$1 iommu=on seconds=$BOOT_SECONDS entry trouble=
    [[ $guest == *-iommu ]] || iommu=off
    fetch_kernel "$series"
    build_modules "$series" "$WORK/modules-$series"
    rm -rf "$dir"
    mkdir -p "$dir/initramfs"
    write_environment "$guest" "$iommu" >"$dir/initramfs/environment"
    build_initramfs "$series" "$dir/initramfs"

    for entry in ${plan[$guest]}; do seconds=$((seconds + ${entry#*:})); done
    boot "$series" "$iommu" "$dir" "$seconds" | sed -u 's/\r$//' | tee "$dir/cases.log" |
        sed -u "s/^/[$guest] /" || trouble="QEMU failed, or ran for over $seconds s"
    rm -r "$dir"/*.img "$dir"/initramfs*

    for entry in ${plan[$guest]}; do
        if grep -q "^ok   ${entry%:*} " "$dir/cases.log"; then
            passed=$((passed + 1))
        else
            failures+=("$guest ${entry%:*}")
            grep -q "^FAIL ${entry%:*} " "$dir/cases.log" || trouble=${trouble:-it stopped early}
        fi
    done
    # The console also covers power-off, and a guest that dies before it can report.
    if grep -qsEf "$ROOT/tests/guest/rig/kernel-faults.txt" "$dir/console.log"; then
        trouble="its kernel logged a warning or a fault"
    fi
    if [[ $trouble ]]; then
        failures+=("$guest: $trouble; see ${dir#"$ROOT"/}/")
        tail -n 40 "$dir"/{qemu,console}.log || true
    fi
}

parse_arguments "$@"
make_plan
if ((list)); then
    for guest in "${GUESTS[@]}"; do
        for entry in ${plan[$guest]:-}; do echo "$guest ${entry%:*}"; done
    done
    exit 0
fi

mkdir -p "$WORK/bin"
exec 9>"$WORK/lock"
flock -w 1800 9 || die "another run holds $WORK"
install_packages qemu-system-x86 busybox-static kmod gcc libc6-dev make libelf1 xz-utils pciutils \
    e2fsprogs jq dmsetup nvme-cli fdisk
fetch_nvidia_header
build_kmod_check "$WORK/bin/kmod-check"
build_tools

passed=0 failures=()
for guest in "${GUESTS[@]}"; do
    [[ ! -v plan[$guest] ]] || run_guest "$guest"
done
for failure in "${failures[@]}"; do echo "failed: $failure"; done
echo "$passed passed, ${#failures[@]} failed"
((${#failures[@]} == 0))
