// SPDX-License-Identifier: BSD-2-Clause
// A group's copies between host memory and a buffer, in multiples of 16 bytes.
//
// Each load may be a round trip over PCIe, so a lane has several in flight. But the copies are
// inlined into the queue's code, so those loads also set the register count of every kernel.
#pragma once

#include "nvm/detail/group.cuh"

namespace nvm {
namespace detail {

#ifdef NVM_DEEP_COPIES
constexpr u32 kChunksInFlight = 16;
#else
constexpr u32 kChunksInFlight = 4;
#endif

// Copies up to `kChunks` chunks that lie `kStride` bytes apart, as far as they start below `bytes`.
// The loads have no conditions of their own, for which the compiler would double their registers.
template <int kChunks, int kStride>
NVM_FN void copy_strided(u64 to, u64 from, int bytes) {
    if (bytes > (kChunks - 1) * kStride) {
        Chunk chunks[kChunks];
        NVM_UNROLL
        for (int i = 0; i < kChunks; ++i) chunks[i] = load_chunk(from + i * kStride);
        NVM_UNROLL
        for (int i = 0; i < kChunks; ++i) store_chunk(to + i * kStride, chunks[i]);
    } else if constexpr (kChunks > 1) {
        constexpr int kFewer = kChunks > 4 ? kChunks / 2 : 1;
        NVM_NO_UNROLL
        for (int at = 0; at < bytes; at += kFewer * kStride)
            copy_strided<kFewer, kStride>(to + at, from + at, bytes - at);
    }
}

// The bytes that a lane holds in registers between its loads and its stores.
constexpr int kLaneBytes = kChunksInFlight * sizeof(Chunk);

// One lane's own copy. The GPU ignores a prefetch of host memory, but a load of any size brings a
// 32-byte sector into L1. So the lane first loads a dword of each sector, and then copies the
// chunks from L1.
#if defined(NVM_DEEP_COPIES) && __CUDA_ARCH__ >= 800
NVM_FN void copy_alone(u64 to, u64 from, int bytes) {
    constexpr int kBatch = 16384;
    NVM_NO_UNROLL
    for (; bytes > 0; bytes -= kBatch, to += kBatch, from += kBatch) {
        const int batch = min(bytes, kBatch);
        NVM_NO_UNROLL
        for (int at = 0; at + 512 <= batch; at += 512) start_loading_l1(from + at);
        NVM_NO_UNROLL
        for (int at = 0; at < batch; at += kLaneBytes)
            copy_strided<kChunksInFlight, sizeof(Chunk)>(to + at, from + at, batch - at);
    }
    // No load may outlast the copy, or it could bring old bytes into L1 after a later acquire.
    finish_loading_l1();
}
#else
// Without shared memory the dwords go to registers, which hold four times as many as chunks.
NVM_FN void copy_alone(u64 to, u64 from, int bytes) {
    constexpr int kSector = 32, kSectors = kLaneBytes / sizeof(u32);
    NVM_NO_UNROLL
    for (; bytes > 0; bytes -= kLaneBytes) {
        if (bytes % (kSectors * kSector) == 0) {
            u32 dwords[kSectors], any = 0;
            NVM_UNROLL
            for (int i = 0; i < kSectors; ++i) dwords[i] = load_dword(from + i * kSector);
            NVM_UNROLL
            for (const u32 dword : dwords) any |= dword;
            // The compiler drops loads that have no use. The copy overwrites this.
            store_word(to, any);
        }
        copy_strided<kChunksInFlight, sizeof(Chunk)>(to, from, bytes);
        to = no_hoist(to) + kLaneBytes, from = no_hoist(from) + kLaneBytes;
    }
}
#endif

// Performs each lane's copy of `bytes`, which may be 0, with all of the group's lanes.
//
// A copy is cut into tiles whose rows have 128 bytes, the most that one PCIe read fetches. Lanes
// take the tiles' columns in turn. Each copy counts as having as many columns as the longest, so
// short ones go side by side.
NVM_FN void copy_each(Group group, u64 to, u64 from, u32 bytes) {
    constexpr u32 kRow = 128, kColumns = kRow / sizeof(Chunk), kTile = kChunksInFlight * kRow;
    if (!group.ballot(bytes)) return;
    if (group.size() < 4) return copy_alone(to, from, bytes);
    // What an owner has written or acquired must hold for the lanes that copy for it.
    group.sync();
    u32 shift = highest_one(kColumns);
    NVM_NO_UNROLL
    while (group.ballot(bytes > kTile / kColumns << shift)) ++shift;
    NVM_NO_UNROLL
    for (u32 first = lowest_one(group.ballot(bytes)) << shift;; first += group.size()) {
        const u64 owners = group.ballot(bytes);
        if (!(owners >> (first >> shift))) break;
        const u32 number = first + group.rank(), column = number & ((1u << no_hoist(shift)) - 1);
        const bool has_owner = owners >> (number >> shift) & 1;
        const u32 owner = has_owner ? number >> shift : lowest_one(owners);
        const u32 at = column / kColumns * kTile + column % kColumns * sizeof(Chunk);
        const u64 owner_to = group.shfl(owner, to), owner_from = group.shfl(owner, from);
        copy_strided<kChunksInFlight, kRow>(owner_to + at, owner_from + at,
                                            group.shfl(owner, bytes) * has_owner - at);
    }
    // The owner's next fence must cover what the other lanes stored for it.
    group.sync();
}

}  // namespace detail
}  // namespace nvm
