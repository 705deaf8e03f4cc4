#!/bin/bash
# Builds and installs the C library: headers, both libraries, and files for pkg-config and CMake.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

usage() {
    cat <<EOF
usage: scripts/install.sh [PREFIX]

PREFIX is /usr/local unless it is given. It builds as you, and uses sudo only to copy into a
directory that you may not write. \$DESTDIR is put in front, for packagers. The tree may be moved.
EOF
}

die() {
    echo "error: $*" >&2
    exit 1
}

case ${1-/usr/local}/$# in
    -h/1 | --help/1) usage && exit ;;
    -* | /1 | */[2-9]) usage >&2 && exit 2 ;;
esac
prefix=$(realpath -m "${DESTDIR:-}${1:-/usr/local}")
command -v cargo >/dev/null || die "cargo is not on the PATH; install Rust, and run this without sudo"

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cargo build --manifest-path "$ROOT/Cargo.toml" --package nvm-gpu-c --release --locked \
    --message-format=json-render-diagnostics >"$stage/artifacts"
built=$(grep -o '"[^"]*/libnvm_gpu_c\.so"' "$stage/artifacts" | head -1 | tr -d '"')
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
series=${version%.*}

tree=$stage/tree
mkdir -p "$tree"/{include,lib/{pkgconfig,cmake/nvm-gpu},share/doc/nvm-gpu}
cp -r "$ROOT/include/nvm" "$tree/include"
cp "$ROOT/LICENSE" "$tree/share/doc/nvm-gpu"
cp "$built" "$tree/lib/libnvm-gpu.so.$version"
cp "${built%.so}.a" "$tree/lib/libnvm-gpu.a"
ln -s "libnvm-gpu.so.$version" "$tree/lib/libnvm-gpu.so.$series"
ln -s "libnvm-gpu.so.$series" "$tree/lib/libnvm-gpu.so"
for file in pkgconfig/nvm-gpu.pc cmake/nvm-gpu/nvm-gpu-config{,-version}.cmake; do
    sed "s/@VERSION@/$version/; s/@SERIES@/$series/" "$ROOT/capi/install/${file##*/}.in" \
        >"$tree/lib/$file"
done
chmod -R u=rwX,go=rX "$tree"

as_owner=()
mkdir -p "$prefix" 2>/dev/null && [[ -w $prefix ]] || as_owner=(sudo)
"${as_owner[@]}" mkdir -p "$prefix" || die "cannot make $prefix"
# A program that is running keeps the old library, which must not change under it.
"${as_owner[@]}" cp -R --no-dereference --remove-destination "$tree"/* "$prefix" ||
    die "cannot copy into $prefix"

echo "installed nvm-gpu $version in $prefix"
case ${DESTDIR:+staged}$prefix in
    staged*) ;;
    /usr | /usr/local) "${as_owner[@]}" /sbin/ldconfig || echo "now run ldconfig as root" ;;
    *) echo "use it with PKG_CONFIG_PATH=$prefix/lib/pkgconfig and LD_LIBRARY_PATH=$prefix/lib" ;;
esac
