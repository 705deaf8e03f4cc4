# shellcheck shell=bash
# Debian's packages: tools are installed; kernels and NVIDIA's source are unpacked into a cache.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/nvm-gpu-test

# Debian's name for the guests' architecture: amd64, or arm64 after use_arm.
GUEST_ARCH=amd64

# The suffix of Debian 12's metapackages for each series, as in linux-image-amd64.
declare -A KERNEL_FLAVOUR=([6.1]=amd64 [6.12]=6.12-amd64 [arm4k]=6.12-arm64 [arm16k]=6.12-arm64-16k)

# shellcheck disable=SC2034 # It is for the scripts that load this one.
GUEST_PACKAGES=(qemu-system-x86 busybox-static kmod gcc libc6-dev make libelf1 xz-utils pciutils e2fsprogs jq
    dmsetup nvme-cli fdisk fio libclang-dev xfsprogs)

die() {
    echo "error: $*" >&2
    exit 1
}

# install_packages PACKAGE...: installs those that are missing.
install_packages() {
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive timeout 900 apt-get -qq)
    for package; do
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *'ok installed' ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    echo "installing ${missing[*]}"
    "${apt[@]}" update || die "cannot update apt's lists"
    "${apt[@]}" -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}" \
        >/dev/null || die "cannot install ${missing[*]}"
}

# Sets up an apt that uses the system's Debian mirrors with contrib added, and changes nothing.
prepare_private_apt() {
    [[ ! -v APT_PREPARED ]] || return 0
    local dir=$CACHE/apt
    mkdir -p "$dir"/{lists/partial,cache/archives/partial,none}
    : >"$dir/status"
    # shellcheck disable=SC2016 # apt expands these.
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' |
        awk '$2 ~ /^bookworm(-updates|-security)?$/ { print "deb", $1, $2, "main contrib" }' |
        sort -u >"$dir/sources.list"
    [[ -s $dir/sources.list ]] || die "apt has no source for Debian 12 (bookworm)"
    cat >"$dir/conf" <<EOF
Dir::Etc::sourcelist "$dir/sources.list";
Dir::Etc::sourceparts "$dir/none";
Dir::State::lists "$dir/lists";
Dir::State::status "$dir/status";
Dir::Cache "$dir/cache";
APT::Architectures "amd64,$GUEST_ARCH";
APT::Sandbox::User "$(id -un)";
Acquire::Retries "3";
EOF
    timeout 300 apt-get -c "$dir/conf" -qq update || die "cannot fetch Debian's package lists"
    APT_PREPARED=1
}

# dependency PACKAGE PATTERN: prints the package's first dependency that matches, with no architecture.
dependency() {
    apt-cache -c "$CACHE/apt/conf" depends "$1" | sed -E 's/<|:[a-z0-9]*>?$//g' |
        awk -v pattern="$2" '$1 ~ /Depends:/ && $2 ~ pattern && !found++ { print $2 }
                             END { exit !found }' || die "$1 depends on no package like $2"
}

# unpack PACKAGE DIR [TAR ARGUMENT...]
unpack() {
    local package=$1 name=${1%:*} dir=$2
    shift 2
    (cd "$dir" && timeout 900 apt-get -c "$CACHE/apt/conf" -qq download "$package") ||
        die "cannot download $package"
    dpkg-deb --fsys-tarfile "$dir/$name"_*.deb | tar -x -C "$dir" "$@"
    rm "$dir/$name"_*.deb
}

# cached NAME FUNCTION [ARGUMENT...]: has the function fill $CACHE/NAME, unless it once did.
cached() {
    local name=$1 dir=$CACHE/$1 fill=$2 lock
    shift 2
    mkdir -p "$CACHE"
    exec {lock}>"$CACHE/lock"
    flock -w 1800 "$lock" || die "another run holds $CACHE"
    if [[ ! -e $dir/complete ]]; then
        echo "fetching $name"
        prepare_private_apt
        rm -rf "$dir"
        mkdir "$dir"
        "$fill" "$dir" "$@"
        touch "$dir/complete"
    fi
    exec {lock}>&-
}

# The URL of the system's mirror of Debian 12. It needs prepare_private_apt.
debian_mirror() {
    awk '$3 == "bookworm" { print $2; exit }' "$CACHE/apt/sources.list"
}

fill_kernel() {
    local dir=$1 flavour=${KERNEL_FLAVOUR[$2]} headers release package unused
    headers=$(dependency "linux-headers-$flavour:$GUEST_ARCH" '^linux-headers-')
    release=${headers#linux-headers-}

    # These are most of the package, and no guest has such hardware.
    unused=(--exclude='*/kernel/'{sound,drivers/{gpu,net,media,usb,infiniband,staging,iio,scsi}})
    unpack "linux-image-$release:$GUEST_ARCH" "$dir" "${unused[@]}"
    [[ -e $dir/lib ]] || ln -s usr/lib "$dir/lib"
    /sbin/depmod -b "$dir" "$release"

    unpack "$headers:$GUEST_ARCH" "$dir"
    for package in '-common$' '^linux-kbuild-'; do
        package=$(dependency "$headers:$GUEST_ARCH" "$package")
        unpack "$package" "$dir" --keep-directory-symlink
    done
    sed -i "s| /usr/src/| $dir/usr/src/|" "$dir/usr/src/$headers/Makefile"
    ln -s "usr/src/$headers" "$dir/build"
    ln -s "boot/vmlinuz-$release" "$dir/vmlinuz"
    echo "$release" >"$dir/release"
}

# fetch_kernel SERIES: $CACHE/linux-SERIES gets vmlinuz, lib/modules/, build/ and release.
fetch_kernel() {
    if [[ $1 == arm64k ]]; then
        cached "linux-$1" fill_64k_kernel
    else
        cached "linux-$1" fill_kernel "$1"
    fi
}

fill_nvidia_source() {
    unpack nvidia-open-kernel-dkms "$1" --wildcards './usr/src/*' --strip-components=4 \
        --exclude='*.o_binary' --exclude='*/nvidia-'{drm,modeset,peermem,uvm}
}

# $CACHE/nvidia-source gets the source of NVIDIA's open driver, without its resource manager.
fetch_nvidia_source() {
    cached nvidia-source fill_nvidia_source
}
