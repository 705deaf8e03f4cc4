// SPDX-License-Identifier: BSD-2-Clause
// Lanes of one warp that work together, named as in cooperative groups, and their shared copies.
#pragma once

#include "nvm/detail/platform.cuh"

namespace nvm {
namespace detail {

template <class T>
NVM_FN T min(T a, T b) {
    return a < b ? a : b;
}

NVM_FN u32 lane_bit() { return no_hoist(lanes_below()) + 1; }

// This lane's position among `lanes`.
NVM_FN u32 rank_in(u32 lanes) { return count_ones(lanes & no_hoist(lanes_below())); }

// The lanes of `lanes` below the first one that is not in `ready`.
NVM_FN u32 leading_run(u32 lanes, u32 ready) {
    const u32 missing = lanes & ~ready;
    return lanes & (missing - 1) & ~missing;
}

// Every lane must make the same calls on a group, in the same order.
struct Group {
    u32 lanes;

    // The lanes that have arrived here together with the same key.
    static NVM_FN Group labeled_partition(Site site, u64 key) {
        return {match_any_sync(active_lanes(site), key)};
    }

    NVM_FN u32 size() const { return count_ones(lanes); }
    NVM_FN u32 rank() const { return rank_in(lanes); }
    NVM_FN bool is_leader() const { return !(lanes & lanes_below()); }
    NVM_FN u32 ballot(bool vote) const { return ballot_sync(lanes, vote); }

    // Orders the lanes' memory accesses among themselves.
    NVM_FN void sync() const { syncwarp(lanes); }

    template <class T>
    NVM_FN T shfl(u32 source, T value) const {
        return shfl_sync(lanes, value, source);
    }

    template <class T>
    NVM_FN T shfl_leader(T value) const {
        return shfl(lowest_one(no_hoist(lanes)), value);
    }
};

// One lane's share of a warp copy: the words at `first`, `first + step` and so on, below `end`.
// `kLoads` loads go out before their stores, since each may be a round trip over PCIe.
// `load` and `store` get the offset in two parts, of which the second is a multiple of `step`.
template <class Word, u32 kLoads, class Load, class Store>
NVM_FN void warp_copy(u32 first, u32 end, u32 step, Load load, Store store) {
    NVM_NO_UNROLL
    for (u32 at = first; at < end; at += kLoads * step) {
        Word words[kLoads] = {};
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i) {
            if (at + i * step < end) load(at, i * step, words[i]);
        }
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i) {
            if (at + i * step < end) store(at, i * step, words[i]);
        }
    }
}

// The whole group copies one range, a multiple of 16 bytes. A warp moves 4 KiB per round trip.
NVM_FN void copy(Group group, u64 to, u64 from, u32 bytes) {
    warp_copy<Chunk, 8>(
        group.rank() * sizeof(Chunk), bytes, group.size() * sizeof(Chunk),
        [=](u32 at, u32 more, Chunk& chunk) { chunk = load_chunk(from + at + more); },
        [=](u32 at, u32 more, Chunk chunk) { store_chunk(to + at + more, chunk); });
}

// Performs the copies of `owners`, none of which needs a second load from any lane. One at a time
// they would cost a round trip each, so eight go together.
NVM_FN void copy_short(Group group, u32 owners, u64 to, u64 from, u32 bytes) {
    constexpr u32 kLoads = 8;
    const u32 at = group.rank() * sizeof(Chunk);
    NVM_NO_UNROLL
    while (owners) {
        Chunk chunks[kLoads] = {};
        u32 loading = owners;
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i, loading &= loading - 1) {
            if (!loading) break;
            const u64 owner_from = group.shfl(lowest_one(loading), from);
            if (at < group.shfl(lowest_one(loading), bytes))
                chunks[i] = load_chunk(owner_from + at);
        }
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i, owners &= owners - 1) {
            if (!owners) break;
            const u64 owner_to = group.shfl(lowest_one(owners), to);
            if (at < group.shfl(lowest_one(owners), bytes)) store_chunk(owner_to + at, chunks[i]);
        }
    }
}

// Performs the copy of every lane that wants one, each with the whole group's lanes.
NVM_FN void copy_each(Group group, bool wanted, u64 to, u64 from, u32 bytes) {
    u32 owners = group.ballot(wanted);
    if (!owners) return;
    // What an owner has written or acquired must hold for the lanes that copy for it.
    group.sync();
    if (!group.ballot(wanted && bytes > group.size() * sizeof(Chunk))) {
        copy_short(group, owners, to, from, bytes);
        owners = 0;
    }
    for (; owners; owners &= owners - 1) {
        const u32 owner = lowest_one(owners);
        const u64 owner_to = group.shfl(owner, to);
        const u64 owner_from = group.shfl(owner, from);
        copy(group, owner_to, owner_from, group.shfl(owner, bytes));
    }
    // The owner's next fence must cover what the other lanes stored for it.
    group.sync();
}

}  // namespace detail
}  // namespace nvm
