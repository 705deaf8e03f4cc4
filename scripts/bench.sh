#!/bin/bash
# Measures the figures of docs/performance.md on GPU 0, and writes them there.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

usage() {
    cat <<EOF
usage: scripts/bench.sh [FLAG...]             build, measure, and rewrite docs/performance.md
       scripts/bench.sh --pack DIR            build into DIR, for a machine without cargo
       scripts/bench.sh --from DIR [FLAG...]  the same from what was packed

The JSON is left in DIR/results.json, or target/bench/results.json. A fio in DIR is preferred.
FLAGs go to "nvm-gpu-bench measure": --gpu=N, --only=queue, file or arrays, and --directory=DIR for
the 4 GiB test file.
EOF
}

pack() {
    mkdir -p "$1"
    cargo build --manifest-path "$ROOT/Cargo.toml" --release --locked -p nvm-gpu-bench
    strip -o "$1/nvm-gpu-bench" "${CARGO_TARGET_DIR:-$ROOT/target}/release/nvm-gpu-bench"
}

# measure DIR [FLAG...]
measure() {
    local dir page=$ROOT/docs/performance.md
    dir=$(realpath "$1")
    shift
    PATH=$dir:$PATH timeout 300 "$dir/nvm-gpu-bench" measure "$@" >"$dir/results.part"
    mv "$dir/results.part" "$dir/results.json"
    [[ ! -e $page ]] || "$dir/nvm-gpu-bench" render "$dir/results.json" "$page"
}

case ${1:-}/$# in
    -h/1 | --help/1) usage ;;
    --pack/2) pack "$2" ;;
    --pack/* | --from/1) usage >&2 && exit 2 ;;
    --from/*) measure "${@:2}" ;;
    *)
        pack "$ROOT/target/bench"
        measure "$ROOT/target/bench" "$@"
        ;;
esac
