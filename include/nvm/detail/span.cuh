// SPDX-License-Identifier: BSD-2-Clause
// Ranges of an array: copied to or from a caller's memory, or handed over in registers.
#pragma once

#include "nvm/detail/pin.cuh"

namespace nvm {
namespace detail {

// The type of one access of so many bytes.
template <u32 kBytes>
struct Unit;
template <>
struct Unit<1> {
    using Word = unsigned char;
};
template <>
struct Unit<2> {
    using Word = unsigned short;
};
template <>
struct Unit<4> {
    using Word = u32;
};
template <>
struct Unit<8> {
    using Word = u64;
};
template <>
struct Unit<16> {
    using Word = Chunk;
};

// A lane copies up to this much by itself.
constexpr u32 kOwnCopy = 64;

// Lane `rank` of `lanes` does its part of a copy, in the widest words that suit it. Its ends are
// multiples of kLeast.
template <bool kWrites, u32 kLeast, u32 kWidth = sizeof(Chunk)>
NVM_FN void copy_words(u32 rank, u32 lanes, u64 cached, u64 memory, u32 bytes) {
    if constexpr (kWidth > kLeast) {
        if ((cached | memory | bytes) % kWidth) {
            return copy_words<kWrites, kLeast, kWidth / 2>(rank, lanes, cached, memory, bytes);
        }
    }
    using Word = typename Unit<kWidth>::Word;
    const auto load = [=](u32 at, u32 more, Word& word) {
        if (kWrites) word = *reinterpret_cast<const Word*>(memory + (at + more));
        if (!kWrites) load_data(cached + (at + more), word);
    };
    const auto store = [=](u32 at, u32 more, Word word) {
        if (kWrites) store_data(cached + (at + more), word);
        if (!kWrites) *reinterpret_cast<Word*>(memory + (at + more)) = word;
    };
    warp_copy<Word, 4>(rank * kWidth, bytes, lanes * kWidth, load, store);
}

// Does the copy of each lane that is `ready`: with all lanes if it is long and they can reach it.
template <bool kWrites, u32 kLeast>
NVM_FN void copy_pieces(Group all, bool ready, u64 cached, u64 memory, u32 bytes) {
    const bool shared = ready && bytes > kOwnCopy && is_global(reinterpret_cast<void*>(memory));
    if (ready && !shared) copy_words<kWrites, kLeast>(0, 1, cached, memory, bytes);
    for (u32 owners = all.ballot(shared); owners; owners &= owners - 1) {
        const u32 owner = lowest_one(owners);
        const u64 owner_cached = all.shfl(owner, cached);
        const u64 owner_memory = all.shfl(owner, memory);
        const u32 owner_bytes = all.shfl(owner, bytes);
        copy_words<kWrites, kLeast>(all.rank(), all.size(), owner_cached, owner_memory,
                                    owner_bytes);
    }
}

// Copies each lane's `bytes` at `position`, a line at a time, up to its first failure.
template <bool kWrites, u32 kLeast>
NVM_FN u32 copy_span(Cache cache, Group all, u64 position, u64 bytes, u64 memory) {
    u32 status = NVM_OK;
    while (all.ballot(bytes)) {
        const u32 skip = cache.within(position);
        const u32 piece = min<u64>(bytes, cache.line_bytes() - skip);
        // A line that is written from end to end need not be read.
        const bool whole = piece == cache.line_bytes();
        const Intent intent = !kWrites ? Intent::kRead
                              : whole  ? Intent::kOverwrite
                                       : Intent::kWrite;
        PinGuard guard(all, bytes, cache.line_of(position), intent);
        do {
            const bool ready = guard.enter(cache, all);
            copy_pieces<kWrites, kLeast>(all, ready, cache.data(guard.slot()) + skip, memory,
                                         piece);
            guard.leave(cache, all);
        } while (!guard.is_over(all));
        if (guard.status()) status = guard.status();
        position += piece;
        memory += piece;
        bytes = status ? 0 : bytes - piece;
    }
    return status;
}

// What a warp holds in registers at once: the chunks of one line, a lane's 512 bytes apart.
struct Batch {
    static constexpr u32 kChunks = 8;
    static constexpr u32 kStep = 32 * sizeof(Chunk);

    u64 position;  // of the first wanted byte
    u32 bytes;
    Chunk chunks[kChunks];

    NVM_FN Batch(Cache cache, u64 from, u64 end) : position(from) {
        const u32 most = min(cache.line_bytes() - cache.within(from), kChunks * kStep - skip());
        bytes = min<u64>(end - from, most);
    }

    // The unwanted bytes of the first chunk.
    NVM_FN u32 skip() const { return position % sizeof(Chunk); }

    template <bool kPinned>
    NVM_FN void load(Cache cache, u32 slot) {
        load_from<kPinned>(cache.data(slot) + cache.within(position));
    }

    // `address` is that of the first wanted byte.
    template <bool kPinned>
    NVM_FN void load_from(u64 address) {
        const u32 own = no_hoist(lane()) * sizeof(Chunk);
        const u64 from = address - skip() + own;
        NVM_UNROLL
        for (u32 i = 0; i < kChunks; ++i) {
            chunks[i] = {};
            const u32 at = own + i * kStep;
            if (at >= skip() + bytes) continue;
            // The chunk at either end may also hold items that others are writing. They go unused.
            if (kPinned && at >= skip() && at + sizeof(Chunk) <= skip() + bytes) {
                load_data(from + i * kStep, chunks[i]);
            } else {
                load_data_racy(from + i * kStep, chunks[i]);
            }
        }
    }

    // Calls `use(index, item)` on this lane's items. The first wanted one has the index `first`.
    template <class T, class Use>
    NVM_FN void hand_over(u64 first, Use& use) {
        // Registers cannot be indexed, so the chunks move down. That costs nothing where the
        // compiler unrolls this, and leaves it free not to if `use` is long.
        for (u32 i = 0; i < kChunks; ++i) {
            for (u32 within = 0; within < sizeof(Chunk); within += sizeof(T)) {
                // Before the first item this wraps.
                const u32 at = i * kStep + no_hoist(lane()) * u32{sizeof(Chunk)} + within - skip();
                const Chunk item = {(within < 8 ? chunks[0].low : chunks[0].high) >> within % 8 * 8,
                                    chunks[0].high};
                if (at < bytes) use(first + at / sizeof(T), recast<T>(item));
            }
            if ((i + 1) * kStep >= skip() + bytes) return;
            NVM_UNROLL
            for (u32 j = 1; j < kChunks; ++j) chunks[j - 1] = chunks[j];
        }
    }
};

// The tags of one set, loaded by a warp: each lane has one.
struct TagProbe {
    u32 first;
    u64 tag;

    NVM_FN TagProbe(Cache cache, u64 position)
        : first(cache.set_of(cache.line_of(position))),
          tag(load64(cache.tag(first + lane() % NVM_ARRAY_WAYS))) {}
};

// A seqlock read of a batch, if `probe` shows its line. A fence must have followed that probe. It
// then probes for the next batch, so that the tags' latency overlaps the data's.
NVM_FN bool seqlock_read_batch(Cache cache, Batch& batch, TagProbe& probe) {
    const Group warp = {~0u};
    const u32 holders = warp.ballot(holds(probe.tag, cache.line_of(batch.position)));
    if (!holders) return false;
    const u32 slot = probe.first + lowest_one(holders) % NVM_ARRAY_WAYS;
    const u64 seen = warp.shfl(lowest_one(holders), probe.tag);
    // The lane that saw the tag has acquired the data for all.
    warp.sync();
    batch.load<false>(cache, slot);
    probe = TagProbe(cache, batch.position + batch.bytes);
    if (warp.ballot(!cache.is_unchanged(slot, seen))) return false;
    if (warp.is_leader()) cache.mark_used(slot, seen);
    return true;
}

// The whole warp passes the items from `position` to `end` to `use`. The first has index `index`.
template <class T, class Use>
NVM_FN u32 for_each_item(Cache cache, u64 position, u64 end, u64 index, Use& use) {
    const Group warp = {~0u};
    if (position == end) return NVM_OK;
    TagProbe probe(cache, position);
    // Acquires the data of the lines that the probe shows.
    fence_acquire();
    for (bool is_new_line = true; position < end; is_new_line = !cache.within(position)) {
        Batch batch(cache, position, end);
        if (seqlock_read_batch(cache, batch, probe)) {
            if (warp.is_leader()) cache.count_hits(is_new_line);
        } else {
            if (const u64 from = bypass(cache, probe.first, probe.tag, position, batch.bytes)) {
                if (warp.is_leader() && is_new_line) cache.count_miss();
                batch.load_from<false>(from);
            } else {
                PinGuard guard(warp, warp.is_leader(), cache.line_of(position), Intent::kRead);
                while (!warp.ballot(guard.enter(cache, warp) || guard.status())) continue;
                if (const u32 status = warp.shfl(0, guard.status())) return status;
                // Working it out again is cheaper than keeping it in registers through a miss.
                batch = Batch(cache, no_hoist(position), end);
                batch.load<true>(cache, warp.shfl(0, guard.slot()));
                guard.leave(cache, warp);
            }
            probe = TagProbe(cache, position + batch.bytes);
            // Acquires the data of the lines that the new probe shows.
            fence_acquire();
        }
        batch.hand_over<T>(index, use);
        position += batch.bytes;
        index += batch.bytes / sizeof(T);
    }
    return NVM_OK;
}

}  // namespace detail
}  // namespace nvm
