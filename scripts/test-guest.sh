#!/bin/bash
# Tests the kernel module, and what runs on it, in QEMU guests with Debian's kernels.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
WORK=$ROOT/target/guest
TARGET=$(cd "$ROOT" && realpath -m "${CARGO_TARGET_DIR:-target}")
# Those that take longest start first.
GUESTS=(6.12-iommu 6.12-noiommu 6.1-iommu 6.1-noiommu)
ARM_GUESTS=(arm{64,16,4}k-{iommu,noiommu})
BOOT_SECONDS=180
DEFAULT_CASE_SECONDS=180

# shellcheck source=tests/guest/rig/packages.sh
source "$ROOT/tests/guest/rig/packages.sh"
# shellcheck source=tests/guest/rig/arm.sh
source "$ROOT/tests/guest/rig/arm.sh"
# shellcheck source=tests/guest/rig/build.sh
source "$ROOT/tests/guest/rig/build.sh"
# shellcheck source=tests/guest/rig/machine.sh
source "$ROOT/tests/guest/rig/machine.sh"
# shellcheck source=tests/guest/rig/stall.sh
source "$ROOT/tests/guest/rig/stall.sh"

usage() {
    cat <<EOF
usage: scripts/test-guest.sh [OPTION]... [CASE]...

Runs the cases in tests/guest/cases/, or those whose names match a CASE pattern. A CASE with a
slash is the path of a case that is kept elsewhere.

  --guest PATTERN  only these guests, of: ${GUESTS[*]}
  --arm            in these guests instead: ${ARM_GUESTS[*]}
  --everywhere     also in the guests that a case leaves out to save time
  --rounds N       how often the cases of sharing repeat their faults (default: 1)
  --release        with the release build of the tools
  --list           print what would run
  --verbose        print the output of cases that pass, too

Needs Debian 12 on x86-64. Downloads are kept in $CACHE, and logs in target/guest/.
EOF
}

parse_arguments() {
    guest_patterns=() case_patterns=() case_files=() everywhere=0 rounds=1 profile=dev list=0 verbose=0
    while (($#)); do
        case $1 in
            --guest=*) guest_patterns+=("${1#*=}") ;;
            --guest)
                (($# > 1)) || { usage >&2 && exit 2; }
                guest_patterns+=("$2")
                shift
                ;;
            --rounds)
                [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || { usage >&2 && exit 2; }
                rounds=$2
                shift
                ;;
            --arm)
                GUESTS=("${ARM_GUESTS[@]}")
                use_arm
                ;;
            --everywhere) everywhere=1 ;;
            --release) profile=release ;;
            --list) list=1 ;;
            --verbose) verbose=1 ;;
            -h | --help) usage && exit 0 ;;
            -*) usage >&2 && exit 2 ;;
            */*) case_files+=("$(realpath -e -- "$1")") ;;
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

# Adds to case_files the cases that a pattern names, or all of them if nothing was asked for.
choose_cases() {
    local file pattern
    for pattern in "${case_patterns[@]}"; do
        compgen -G "$ROOT/tests/guest/cases/$pattern.sh" >/dev/null || die "no case matches $pattern"
    done
    ((${#case_patterns[@]} || !${#case_files[@]})) || return 0
    for file in "$ROOT"/tests/guest/cases/*.sh; do
        if matches "$(basename "$file" .sh)" "${case_patterns[@]}"; then case_files+=("$file"); fi
    done
}

# Sets plan[GUEST] to a list of NAME:SECONDS, and planned[NAME] to the file of each case in it.
make_plan() {
    local file name guests iommu seconds guest
    declare -gA plan=() planned=()
    for file in "${case_files[@]}"; do
        name=$(basename "$file" .sh)
        read -ra guests <<<"$(setting "$file" guests)"
        # A choice among the x86 guests rules out no Arm one.
        [[ $GUEST_ARCH == amd64 || ${guests[*]} == *arm* ]] || guests=()
        iommu=$(setting "$file" needs)
        seconds=$(setting "$file" timeout)
        for guest in "${GUESTS[@]}"; do
            matches "$guest" "*-${iommu:-*}" || continue
            ((everywhere)) || matches "$guest" "${guests[@]}" || continue
            planned[$name]=$file
            matches "$guest" "${guest_patterns[@]}" || continue
            plan[$guest]+="$name:$((rounds * ${seconds:-$DEFAULT_CASE_SECONDS})) "
        done
        [[ -v planned[$name] ]] || die "the settings of case $name leave it no guest"
    done
    ((${#plan[@]})) || die "no case runs in the chosen guests; see --list and --everywhere"
}

# write_environment GUEST IOMMU ATTEMPT CASES: the variables that init.sh exports to every case.
write_environment() {
    local series=${1%-*} tools=$TARGET/${CARGO_BUILD_TARGET:-.}/${profile/dev/debug} ports=(ttyS1 ttyS2)
    [[ $GUEST_ARCH == amd64 ]] || ports=(ttyS0 ttyS1)
    cat <<EOF
ROOT='$ROOT'
SYSTEM='${SYSTEM:-}'
SHARED='${shared[*]}'
OUTPUT_PORT=${ports[0]}
PULSE_PORT=${ports[1]}
GUEST=$1
IOMMU=$2
ATTEMPT=$3
CASES='$4'
CASE_FOLDER='$WORK/cases'
VERBOSE=$verbose
ROUNDS=$rounds
MODULES='$WORK/modules-$series'
MODPROBE_OPTIONS='-C /dev/null -d $CACHE/linux-$series'
PATH='$WORK/bin:$tools:$tools/examples':\$PATH
TMPDIR=/run/scratch
HOME=/run/scratch
EOF
}

# run_cases GUEST ATTEMPT CASES: leaves its logs in $WORK/GUEST/, and a file "ended" if QEMU ended well.
run_cases() {
    local guest=$1 series=${1%-*} dir=$WORK/$1 iommu=on seconds=$BOOT_SECONDS entry
    [[ $guest == *-iommu ]] || iommu=off
    mkdir -p "$dir/initramfs"
    write_environment "$guest" "$iommu" "$2" "$3" >"$dir/initramfs/environment"
    build_initramfs "$series" "$dir/initramfs"

    for entry in $3; do seconds=$((seconds + ${entry#*:})); done
    boot "$series" "$iommu" "$dir" "$seconds" | sed -u 's/\r$//' | tee -a "$dir/cases.log" &&
        touch "$dir/ended"
    rm -r "$dir"/*.img "$dir"/initramfs* "$dir"/monitor.* "$dir/pulse"
}

# run_guest GUEST: if it stalls, a new one gets the cases that are left, once.
run_guest() {
    local guest=$1 dir=$WORK/$1 entry left=
    run_cases "$guest" 1 "${plan[$guest]}"
    [[ -e $dir/stalled ]] || return 0
    echo "the guest has stopped making progress; its console ends:"
    tail -n 60 "$dir/console.log"
    only_stalled "$dir" || return 0
    for entry in ${plan[$guest]}; do
        grep -qE "^(ok  |FAIL) ${entry%:*} " "$dir/cases.log" || left+="$entry "
    done
    mkdir "$dir/first"
    mv "$dir"/{stalled,console.log,qemu.log} "$dir/first"
    echo "running the remaining cases once more, in a new guest; see ${dir#"$ROOT"/}/first/"
    run_cases "$guest" 2 "$left"
}

# A guest keeps about one CPU busy.
run_guests() {
    local guest running=0
    for guest; do
        ((running++ < $(nproc))) || wait -n || true
        # A background job would otherwise ignore Ctrl-C.
        (trap - INT && run_guest "$guest" | sed -u "s/^/[$guest] /") &
    done
    wait
}

# judge_guest GUEST: adds to passed and failures.
judge_guest() {
    local guest=$1 dir=$WORK/$1 entry trouble=
    [[ -e $dir/ended ]] || trouble="QEMU failed, or ran out of time"
    [[ ! -e $dir/stalled ]] || trouble="it stopped making progress"
    [[ ! -d $dir/first ]] || echo "note: $guest stalled, and its remaining cases ran in a new guest"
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
choose_cases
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
install_packages "${GUEST_PACKAGES[@]}"
shared=()
if [[ $GUEST_ARCH == arm64 ]]; then
    fetch_arm_tools
    shared=("$ROOT" "$TARGET" "$CACHE")
    mkdir -p "${shared[@]/#/$SYSTEM}"
fi
build_kmod_check "$WORK/bin/kmod-check"
build_tools "$profile"
mkdir -p "$WORK/cases"
for name in "${!planned[@]}"; do ln -sf "${planned[$name]}" "$WORK/cases/$name.sh"; done

chosen=() passed=0 failures=()
for guest in "${GUESTS[@]}"; do
    [[ -v plan[$guest] ]] || continue
    chosen+=("$guest")
    fetch_build_trees "${guest%-*}"
    build_modules "${guest%-*}" "$WORK/modules-${guest%-*}"
    rm -rf "${WORK:?}/$guest"
done
run_guests "${chosen[@]}"
for guest in "${chosen[@]}"; do judge_guest "$guest"; done
for failure in "${failures[@]}"; do echo "failed: $failure"; done
echo "$passed passed, ${#failures[@]} failed"
((${#failures[@]} == 0))
