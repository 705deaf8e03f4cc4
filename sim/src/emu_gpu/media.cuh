// SPDX-License-Identifier: BSD-2-Clause
// emu-gpu's blocks. One that was never written holds the test pattern. A written one has an entry
// in a hash table: its generation if it is still the pattern, otherwise its place in a pool.
#pragma once

#include "nvm/detail/pattern.cuh"
#include "walk.cuh"

namespace emu {

// An entry is (block + 1) << 24, with a generation or with kPooled and an index.
constexpr u32 kValueBits = 24;
constexpr u32 kPooled = 1u << 23;

// Where a block is in the test pattern. No command of a stripe crosses the end of a unit.
NVM_FN u64 pattern_offset(const nvm_emu& emu, u64 block) {
    const u64 place = block << emu.block_shift;
    return emu.pattern_first + place + (place >> emu.pattern_unit_shift) * emu.pattern_gap;
}

// The entry of `block`, or the empty one that would take it. The table never fills.
NVM_FN u64 find_entry(const nvm_emu& emu, u64 block, u64& entry) {
    for (u32 at = static_cast<u32>(mix(block));; ++at) {
        const u64 address = emu.table + u64{at & emu.table_mask} * sizeof(u64);
        entry = load64(address);
        if (!entry || entry >> kValueBits == block + 1) return address;
    }
}

NVM_FN u64 pool_address(const nvm_emu& emu, u64 entry) {
    return emu.pool + ((entry & (kPooled - 1)) << emu.block_shift);
}

// Data moves in pieces of 16 bytes, or of 4 where a command is not aligned to more.
struct Piece {
    u32 size;

    NVM_FN explicit Piece(const Walk& walk) : size(walk.address % sizeof(Chunk) ? 4 : 16) {}

    NVM_FN Chunk load(u64 at) const { return size == 4 ? Chunk{load32(at), 0} : load_chunk(at); }

    NVM_FN void store(u64 at, Chunk data) const {
        return size == 4 ? store32(at, static_cast<u32>(data.low)) : store_chunk(at, data);
    }

    NVM_FN Chunk pattern(u64 offset, u64 generation) const {
        if (size != 4) return pattern_chunk(offset, generation);
        return {static_cast<u32>(pattern_word(offset & ~7ull, generation) >> (offset & 4) * 8), 0};
    }
};

NVM_FN void read_block(const nvm_emu& emu, u64 block, Walk& walk) {
    const Piece piece(walk);
    u64 entry = 0;
    if (emu.table) find_entry(emu, block, entry);
    NVM_NO_UNROLL
    for (u32 at = 0; at < 1u << emu.block_shift; at += piece.size) {
        const u64 address = walk.next(emu, piece.size);
        if (!address) return;
        Chunk data = entry & kPooled
                         ? piece.load(pool_address(emu, entry) + at)
                         : piece.pattern(pattern_offset(emu, block) + at, entry & 0xffff);
        if (at == 96 && block == emu.faults.corrupt_block) data.low ^= 0x10;
        piece.store(address, data);
    }
}

// The generation of the block that `walk` stands at, or kPooled if it is not the pattern.
NVM_FN u32 classify(const nvm_emu& emu, u64 block, Walk& walk) {
    const Piece piece(walk);
    u32 generation = 0;
    bool matches = true;
    NVM_NO_UNROLL
    for (u32 at = 0; at < 1u << emu.block_shift; at += piece.size) {
        const u64 address = walk.next(emu, piece.size);
        if (!address) break;
        const Chunk found = piece.load(address);
        if (at < 8) generation = static_cast<u32>(found.low >> (at ? 16 : 48));
        const Chunk expected = piece.pattern(pattern_offset(emu, block) + at, generation);
        matches &= found.low == expected.low && found.high == expected.high;
    }
    return matches ? generation : kPooled;
}

NVM_FN void write_block(const nvm_emu& emu, u64 block, Walk& walk) {
    const Piece piece(walk);
    Walk data = walk;
    u64 value = classify(emu, block, walk);
    if (walk.status) return;
    if (value == kPooled) value = ~0ull;  // needs a place in the pool
    u64 entry;
    for (;;) {
        const u64 address = find_entry(emu, block, entry);
        if (entry & kPooled) break;  // a block keeps its place
        const u64 stored = NVM_AT(emu.counters, nvm_emu_counters, stored);
        if (!entry && fetch_add64(stored, 1) >= emu.table_mask / 4 * 3) {
            return walk.fail(kCapacityExceeded);
        }
        if (value == ~0ull) {
            const u64 index = fetch_add64(NVM_AT(emu.counters, nvm_emu_counters, pooled), 1);
            if (index >= emu.pool_blocks) return walk.fail(kCapacityExceeded);
            value = kPooled | index;
        }
        const u64 wanted = (block + 1) << kValueBits | value;
        if (compare_swap64(address, entry, wanted) == entry) {
            entry = wanted;
            break;
        }
    }
    if (!(entry & kPooled)) return;
    NVM_NO_UNROLL
    for (u32 at = 0; at < 1u << emu.block_shift; at += piece.size) {
        piece.store(pool_address(emu, entry) + at, piece.load(data.next(emu, piece.size)));
    }
}

// The fast way, for aligned reads while nothing has been written: the warp fills a page at a time.
NVM_FN void read_pattern(const nvm_emu& emu, Group warp, bool wanted, u64 offset, Walk& walk) {
    for (u32 owners; (owners = warp.ballot(wanted && walk.bytes)) != 0;) {
        for (; owners; owners &= owners - 1) {
            const u32 owner = lowest_one(owners);
            const u64 to = warp.shfl(owner, walk.address);
            const u64 from = warp.shfl(owner, offset);
            const u32 bytes = warp.shfl(owner, walk.bytes);
            NVM_NO_UNROLL
            for (u32 at = lane() * sizeof(Chunk); at < bytes; at += 32 * sizeof(Chunk)) {
                store_chunk(to + at, pattern_chunk(from + at, 0));
            }
        }
        offset += walk.bytes;
        if (wanted) walk.advance(emu);
    }
}

}  // namespace emu
