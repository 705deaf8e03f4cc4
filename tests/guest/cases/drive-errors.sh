# shellcheck shell=bash
# QEMU's injected errors come back with their status and block, from the CPU's queue and the GPU's.
# guests: 6.1-noiommu

# fails_with REGEX COMMAND...: it exits with 1, says that, and has no rate.
fails_with() {
    local wanted=$1 status=0
    shift
    "$@" --ctrl="$NODE" --json >result 2>summary || status=$?
    ((status == 1)) || fail "$* exited with $status: $(<summary)"
    result_is "(.error.message | test(\"$wanted\")) and .iops == null"
    expect_no_pins
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_FAULTY"
bad_read="read at block 40000 of $NODE failed: unrecovered read error .NVMe status 0x281"
bad_write="write at block 50000 of $NODE failed: write fault .NVMe status 0x280"

# Commands of one block, with good ones in flight on both sides.
cpu=(nvm-latency-bench --blocks=64 "--queue=no=1,size=512" --iterations=1)
fails_with "$bad_read" "${cpu[@]}" --offset=39977
fails_with "$bad_write" "${cpu[@]}" --offset=49977 --write
fails_with "0x281., in blocks 39990 to 40009" nvm-ctl read --offset=$((39990 * 512)) --length=10K -o copy
[[ ! -e copy ]] || fail "a failed read left its output"

gpu=(nvm-cuda-bench --gpu=cpu --io-size=512 --chunks=2)
for path in direct staged; do
    fails_with "$bad_read" "${gpu[@]}" --path="$path" --offset=39977
    result_is '.errors == 1'
    fails_with "$bad_write" "${gpu[@]}" --path="$path" --offset=49977 --rw=write
    result_is '.errors == 1'
done

# Every block between the two is good.
cpu_bench --ctrl="$NODE" --offset=40001 --blocks=9999 --iterations=1 --write --verify
result_is .verified
