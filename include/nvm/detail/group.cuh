// SPDX-License-Identifier: BSD-2-Clause
// Lanes of one warp that work together, and the copies that they share.
#pragma once

#include "nvm/detail/platform.cuh"

namespace nvm {
namespace detail {

NVM_FN u32 lane_bit() { return here(lanes_below()) + 1; }

// This lane's position among `lanes`.
NVM_FN u32 rank_in(u32 lanes) { return count_ones(lanes & here(lanes_below())); }

// The members of `lanes` below the first one that is not in `ready`.
NVM_FN u32 leading_run(u32 lanes, u32 ready) {
    const u32 missing = lanes & ~ready;
    return lanes & (missing - 1) & ~missing;
}

// Every member must make the same calls on a group, in the same order.
struct Group {
    u32 lanes;

    // The lanes that have arrived here together with the same key.
    static NVM_FN Group gather(Site site, u64 key) { return {match(active_lanes(site), key)}; }

    NVM_FN u32 size() const { return count_ones(lanes); }
    NVM_FN u32 rank() const { return rank_in(lanes); }
    NVM_FN bool leads() const { return !(lanes & lanes_below()); }
    NVM_FN u32 where(bool vote) const { return ballot(lanes, vote); }

    // Orders the members' memory accesses among themselves.
    NVM_FN void sync() const { meet(lanes); }

    template <class T>
    NVM_FN T from(u32 member, T value) const {
        return shuffle(lanes, value, member);
    }

    template <class T>
    NVM_FN T from_leader(T value) const {
        return from(lowest_one(here(lanes)), value);
    }
};

// The whole group copies one range, a multiple of 16 bytes. Loads go out eight at a time, since
// each may be a round trip over PCIe: a warp then moves 4 KiB in one.
NVM_FN void copy(Group group, u64 to, u64 from, u32 bytes) {
    constexpr u32 kLoads = 8;
    const u32 step = group.size() * sizeof(Chunk);
    NVM_NO_UNROLL
    for (u32 at = group.rank() * sizeof(Chunk); at < bytes; at += kLoads * step) {
        Chunk chunks[kLoads] = {};
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i) {
            if (at + i * step < bytes) chunks[i] = load_chunk(from + at + i * step);
        }
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i) {
            if (at + i * step < bytes) store_chunk(to + at + i * step, chunks[i]);
        }
    }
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
            const u64 owner_from = group.from(lowest_one(loading), from);
            if (at < group.from(lowest_one(loading), bytes))
                chunks[i] = load_chunk(owner_from + at);
        }
        NVM_UNROLL
        for (u32 i = 0; i < kLoads; ++i, owners &= owners - 1) {
            if (!owners) break;
            const u64 owner_to = group.from(lowest_one(owners), to);
            if (at < group.from(lowest_one(owners), bytes)) store_chunk(owner_to + at, chunks[i]);
        }
    }
}

// Performs the copy of every member that wants one, each with the whole group's lanes.
NVM_FN void copy_each(Group group, bool wanted, u64 to, u64 from, u32 bytes) {
    u32 owners = group.where(wanted);
    if (!owners) return;
    // What an owner has written or acquired must hold for the lanes that copy for it.
    group.sync();
    if (!group.where(wanted && bytes > group.size() * sizeof(Chunk))) {
        copy_short(group, owners, to, from, bytes);
        owners = 0;
    }
    for (; owners; owners &= owners - 1) {
        const u32 owner = lowest_one(owners);
        const u64 owner_to = group.from(owner, to);
        const u64 owner_from = group.from(owner, from);
        copy(group, owner_to, owner_from, group.from(owner, bytes));
    }
    // And the owner's next fence must cover what they wrote.
    group.sync();
}

}  // namespace detail
}  // namespace nvm
