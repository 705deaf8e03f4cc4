# shellcheck shell=bash
# A throttled drive times out, and serves again: a later run, and the same CPU queue pair.
# guests: 6.1-noiommu 6.12-iommu

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_FAULTY"
drive=(--ctrl="$NODE" --namespace=2)

# In each, the second read of 512 KiB is held back for two seconds.
guest-recover "$NODE" 2
expect_no_pins

expect_failure "read at block (0|1024) of $NODE: no completion within 1s.*raise the timeout" \
    nvm-latency-bench "${drive[@]}" --bytes=1M --queue=no=1 --iterations=1 --timeout=1s
expect_no_pins
cpu_bench "${drive[@]}" --pages=1 --iterations=1 --verify
result_is .verified

expect_failure "read at block (0|1024) of $NODE did not complete within 1s.*raise the timeout" \
    nvm-cuda-bench "${drive[@]}" --gpu=cpu --path=direct --threads=2 --chunks=1 --io-size=512K --timeout=1s
expect_no_pins
bench "${drive[@]}" --path=direct --threads=1 --chunks=1 --verify
result_is .verified
