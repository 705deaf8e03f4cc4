#!/bin/bash
# Counts the instructions that the CPU queue spends to submit and reap a 4 KiB read, with callgrind.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

READS=10000
LIMIT=150

# Other people's crates take no part in a read, and long to optimise.
cargo build --quiet --release --locked -p nvm-gpu-queue-cost \
    --config 'profile.release.package."*".opt-level=0'
profile=$(mktemp)
trap 'rm -f "$profile"' EXIT
valgrind --quiet --tool=callgrind --callgrind-out-file="$profile" --toggle-collect='*measured_*' \
    "${CARGO_TARGET_DIR:-target}/release/queue-cost" "$READS"
total=$(sed -n 's/^totals: //p' "$profile")
echo "the CPU queue spends $((total / READS)) instructions on a read; the limit is $LIMIT"
((total >= READS && total <= LIMIT * READS))
