# shellcheck shell=bash
# nvm-latency-bench on a PCIe drive: libnvm's own command line, and data and queues in the peer's BAR.
# guests: 6.12-noiommu

as_in_libnvm=(nvm-latency-bench --ctrl=/dev/libnvm0 --blocks=2 "--queue=no=128,location=local" --bw)

give_to_linux "$DRIVE_WIDE"
blkdiscard --force --zeroout "$DISK" 2>/dev/null
load_modules
give_to_libnvm "$DRIVE_WIDE"
"${as_in_libnvm[@]}" 2>summary || fail "$(<summary)"
expect OK! tail -n 1 summary
grep -q "^Queue #128 read percentiles (1000 samples)" summary
expect_failure "^$" grep -iE "unmap|error|fail" summary
expect_no_pins

# Zeroed blocks look as if they were never written.
cpu_bench --ctrl="$DRIVE_WIDE" --bytes=32M --offset=32M --random=uniform --bw --duration=200ms
result_is '.drive == "pcie" and .model == "QEMU NVMe Ctrl" and .timeline[0].celsius == 50'
result_is 'any(.warnings[]; test("100% of the range seems never to have been written"))'

use_peer_bar
echo 1 >"$MOCK/refuse_peer"
cpu_bench --ctrl="$NODE" --gpu=cpu --bytes=1M --iterations=1 --bw --write --force --verify
result_is '.path == "staged" and .verified'
expect_failure "cannot put a queue in GPU memory" \
    nvm-latency-bench --ctrl="$NODE" --gpu=cpu --queue=no=1,location=gpu
echo 0 >"$MOCK/refuse_peer"

echo 1 >"$MOCK/misroute"
expect_failure "its data did not arrive" nvm-latency-bench --ctrl="$NODE" --gpu=cpu --iterations=1
echo 0 >"$MOCK/misroute"

cpu_bench --ctrl="$NODE" --gpu=cpu --bytes=1M --iterations=2 --write --force --verify \
    --queue=no=1,prps=3,location=gpu --queue=no=77,cmds=5
result_is '.path == "direct" and .verified and .bytes == 2097152 and .write.bytes == 2097152'
result_is 'all(.warnings[]; test("never") | not)'
expect_no_pins

unbind "$DRIVE_WIDE"
give_to_libnvm "$DRIVE_PLAIN"
expect_failure "there is no queue 128: /dev/libnvm0 has 64 queue pairs" "${as_in_libnvm[@]}"
expect_no_pins
