// SPDX-License-Identifier: BSD-2-Clause
// Copies of any alignment. They load aligned chunks, since a load may cross PCIe and a store does
// not, and they store to no byte outside their range.
#pragma once

#include "nvm/detail/group.cuh"

namespace nvm {
namespace detail {

template <class Word>
NVM_FN void store_words(u64 to, Chunk chunk, u32 begin, u32 end) {
    NVM_NO_UNROLL
    for (u32 at = begin; at < end; at += sizeof(Word)) {
        const u64 half = at < 8 ? chunk.low : chunk.high;
        *reinterpret_cast<Word*>(to + at) = static_cast<Word>(half >> at % 8 * 8);
    }
}

// Stores a chunk's bytes from `begin` to `end`. Its byte 0 would go to `to`.
NVM_FN void store_part(u64 to, Chunk chunk, u32 begin, u32 end) {
    if (end - begin == sizeof(Chunk) && to % sizeof(Chunk) == 0) return store_chunk(to, chunk);
    if ((to | begin | end) % sizeof(u32) == 0) return store_words<u32>(to, chunk, begin, end);
    store_words<unsigned char>(to, chunk, begin, end);
}

// The group performs each lane's copy, of zeros if `from` is 0.
NVM_FN void copy_exactly(Group group, u64 own_to, u64 own_from, u32 own_bytes) {
    for (u32 owners = group.ballot(own_bytes); owners; owners &= owners - 1) {
        const u32 owner = lowest_one(owners);
        const u64 source = group.shfl(owner, own_from);
        const u32 skip = source % sizeof(Chunk), end = skip + group.shfl(owner, own_bytes);
        const u64 from = source - skip, to = group.shfl(owner, own_to) - skip;
        warp_copy<Chunk, 8>(
            group.rank() * sizeof(Chunk), end, group.size() * sizeof(Chunk),
            [=](u32 at, u32 more, Chunk& chunk) {
                if (from) chunk = load_chunk(from + at + more);
            },
            [=](u32 at, u32 more, Chunk chunk) {
                const u32 rest = min<u32>(end - at - more, sizeof(Chunk));
                store_part(to + at + more, chunk, at + more ? 0 : skip, rest);
            });
    }
}

}  // namespace detail
}  // namespace nvm
