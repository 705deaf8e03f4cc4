# shellcheck shell=bash
# Eight processes read one drive. A killed client, a timeout, a reset and a killed server each stay
# within their bounds.
# guests: 6.12-iommu

RANKS=(0 1 2 3 4 5 6 7)

start_ranks() {
    rm -f rank*
    ranks=()
    for rank in "${RANKS[@]}"; do
        guest-rank "$DRIVE_FAULTY" "rank$rank" 2>"rank$rank.err" &
        ranks+=($!)
    done
    all_go_on 0
}

# has_more RANK COUNT: it has had more good launches than that.
has_more() {
    local good
    [[ -e rank$1 ]] && read -r good _ <"rank$1" && ((good > $2))
}

# all_go_on FAILURES: each rank has further good launches, and at most so many have failed in all.
all_go_on() {
    local rank good bad counts=()
    for rank in "${RANKS[@]}"; do
        good=0
        [[ ! -e rank$rank ]] || read -r good _ <"rank$rank"
        counts+=("$good")
    done
    for rank in "${RANKS[@]}"; do
        wait_until 60 has_more "$rank" $((counts[rank] + 1))
        read -r _ bad <"rank$rank"
        ((bad <= $1)) || fail "$bad launches of rank $rank failed: $(<"rank$rank.err")"
    done
}

load_modules
use_peer_bar
give_to_libnvm "$DRIVE_FAULTY"
nvm-ctl fill --ctrl="$NODE" --length=128K --force 2>/dev/null
# Namespace 2 is slow, so its commands stay in flight.
slow=(--namespace=2 --threads=2 --io-size=256K --queues=1)

for ((round = 0; round < ROUNDS; round++)); do
    start_server "$NODE"
    start_ranks
    nvm-ctl smart --ctrl="$NODE" >/dev/null

    start_bench "$NODE" "${slow[@]}"
    server_is '(.clients | length) == 9'
    kill_holder
    wait_until 20 server_is '(.clients | length) == 8'
    expect_failure "did not complete" nvm-cuda-bench --gpu=cpu --ctrl="$NODE" "${slow[@]}" --timeout=100ms
    all_go_on 0
    server_is '.resets == 0'

    # With no bus mastering, the controller's next fetch fails, and it reports a fatal status.
    setpci -s "$DRIVE_FAULTY" COMMAND=0:4
    wait_until 20 server_is '.resets > 0'
    all_go_on 1

    kill_server
    if is_bus_master "$DRIVE_FAULTY"; then fail "the drive is still a bus master"; fi
    for rank in "${RANKS[@]}"; do
        if wait "${ranks[rank]}"; then fail "rank $rank succeeded"; fi
        grep -q "server has ended" "rank$rank.err" || fail "rank $rank said: $(<"rank$rank.err")"
    done
    expect_no_pins
done
compare_with_linux "$DRIVE_FAULTY" 1 gpu
