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

NVM_FN u32 lane_bit() { return lanes_below() + 1; }

// This lane's position among `lanes`.
NVM_FN u32 rank_in(u32 lanes) { return count_ones(lanes & lanes_below()); }

// The lanes of `lanes` below the first one that is not in `ready`.
NVM_FN u32 leading_run(u32 lanes, u32 ready) {
    const u32 missing = lanes & ~ready;
    return lanes & (missing - 1) & ~missing;
}

// Every lane must make the same calls on a group, in the same order.
struct Group {
    u32 lanes;
    // Whether it is known to be one lane. Where this is a constant, no collective is left.
    bool is_alone = false;

    // The lanes that have arrived here together with the same key.
    static NVM_FN Group labeled_partition(Site site, u64 key) {
        return {match_any_sync(active_lanes(site), key)};
    }

    NVM_FN u32 size() const { return is_alone ? 1 : count_ones(no_hoist(lanes)); }
    NVM_FN u32 rank() const { return is_alone ? 0 : rank_in(lanes); }
    NVM_FN bool is_leader() const { return is_alone || !(lanes & lanes_below()); }

    NVM_FN u32 ballot(bool vote) const {
        if (is_alone) return vote ? lanes : 0;
        return ballot_sync(lanes, vote);
    }

    // Orders the lanes' memory accesses among themselves.
    NVM_FN void sync() const {
        if (!is_alone) syncwarp(lanes);
    }

    template <class T>
    NVM_FN T shfl(u32 source, T value) const {
        return is_alone ? value : shfl_sync(lanes, value, source);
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

}  // namespace detail
}  // namespace nvm
