// SPDX-License-Identifier: BSD-2-Clause
// Looking a line up in its set, and making room for one that is not there.
//
// The clock algorithm chooses the victim. An insertion takes the set lock, which succeeds only if
// there has been no insertion since the snapshot; so a line is never in two slots. Nothing waits.
#pragma once

#include "nvm/detail/line_io.cuh"

namespace nvm {
namespace detail {

constexpr u32 kAllWays = (1u << NVM_ARRAY_WAYS) - 1;
static_assert(NVM_ARRAY_WAYS == 8, "the set lock has three bits for the hand");

// A set at one moment. Each mask has a bit for each way.
struct SetSnapshot {
    u32 first;  // its first slot
    u32 set_lock;
    u64 found = 0;  // the line's tag, if it is there,
    u32 slot = 0;   // and its slot
    u32 empty = 0;
    u32 used = 0;
    u32 idle = 0;  // with no pin, and unlocked or prefetching
    u32 prefetching = 0;
    u32 dirty = 0;
    u32 write_failed = 0;

    NVM_FN SetSnapshot(Cache cache, u64 line) : first(cache.set_of(no_hoist(line))) {
        // Acquires the tags of the insertions so far.
        set_lock = acquire32(cache.set_lock(first));
        NVM_UNROLL
        for (u32 way = 0; way < NVM_ARRAY_WAYS; way += 2) {
            const Chunk tags = load_pair(cache.set(first) + way * sizeof(u64));
            const u64 states =
                load64(NVM_AT(cache.set(first), nvm_array_set, states) + way * sizeof(u32));
            note(way, line, tags.low, static_cast<u32>(states));
            note(way + 1, line, tags.high, states >> 32);
        }
    }

    // Sets `line_io` to a `kind` for the line, or to one that frees a slot, or leaves it empty if
    // the caller must retry. A prefetch takes only a slot that needs no wait. Returns whether it
    // lost a race with another thread, so that an immediate retry is worthwhile.
    NVM_FN bool make_room(Cache cache, u64 line, LineIo::Kind kind, LineIo& line_io) const {
        if (set_lock & 1) return true;
        const u32 home = cache.home_of(no_hoist(line)) % NVM_ARRAY_WAYS;
        // A line that the drive has refused is tried again only when there is no other.
        u32 choices = idle & (write_failed == kAllWays ? kAllWays : ~write_failed);
        if (kind == LineIo::kPrefetch) choices &= ~(prefetching | dirty);
        // An empty slot that is in use has just been taken, perhaps for this very line.
        if (empty) choices &= empty & ~(prefetching | dirty);
        if (!choices) return empty;
        if (empty && choices >> home & 1) choices = 1u << home;
        const u32 best = choices & ~used ? choices & ~used : choices;
        const u32 hand = set_lock >> 1 & 7;
        const u32 steps = lowest_one((best | best << NVM_ARRAY_WAYS) >> hand);
        const u32 way = (hand + steps) % NVM_ARRAY_WAYS;
        if (prefetching >> way & 1) {
            return !line_io.adopt(cache, first + way, NVM_LINE_LOCKED | NVM_LINE_PREFETCHING);
        }
        if (dirty >> way & 1) {
            return !line_io.clean(
                cache, first + way,
                NVM_LINE_DIRTY | (write_failed >> way & 1 ? NVM_LINE_WRITE_FAILED : 0));
        }
        // With no unused line, the hand has been all the way round.
        const u32 arc = ((1u << steps) - 1) << hand;
        const u32 passed = used >> way & 1 ? kAllWays : arc | arc >> NVM_ARRAY_WAYS;
        if (!insert(cache, line, way, kind)) return true;
        line_io = {kind, first + way};
        NVM_NO_UNROLL
        for (u32 ways = passed & used & ~(1u << way); ways; ways &= ways - 1) {
            clear_bits64(cache.tag(first + lowest_one(ways)), kUsed);
        }
        return false;
    }

private:
    NVM_FN void note(u32 way, u64 line, u64 tag, u32 state) {
        const u32 bit = 1u << way;
        if (names(tag, line)) found = tag, slot = first + way;
        if (is_empty(tag)) empty |= bit;
        if (tag & kUsed) used |= bit;
        if (state & NVM_LINE_PREFETCHING) prefetching |= bit;
        if (state & NVM_LINE_DIRTY) dirty |= bit;
        if (state & NVM_LINE_WRITE_FAILED) write_failed |= bit;
        const u32 holders =
            state & NVM_LINE_PREFETCHING ? NVM_LINE_PINS : NVM_LINE_PINS | NVM_LINE_LOCKED;
        if (!(state & holders)) idle |= bit;
    }

    NVM_FN bool insert(Cache cache, u64 line, u32 way, LineIo::Kind kind) const {
        if (compare_swap32(cache.set_lock(first), set_lock, set_lock | 1) != set_lock) return false;
        const u32 locked = NVM_LINE_LOCKED | (kind == LineIo::kBlank ? NVM_LINE_DIRTY : 0) |
                           (kind == LineIo::kPrefetch ? 0 : 1);
        if (compare_swap32(cache.state(first + way), 0, locked)) {
            fetch_add32(cache.set_lock(first), ~0u);
            return false;
        }
        // Acquires the last use of the slot, and its tag.
        fence_acquire();
        const u32 insertions = (set_lock >> 4) + 1;
        // A prefetched line must last until it is wanted, so it starts with a second chance.
        const u64 tag = arriving(line, insertions) | (kind == LineIo::kPrefetch ? kUsed : 0);
        const u64 evicted = exchange64(cache.tag(first + way), tag);
        // Releases the tag to the next insertion; and puts it before the new data, for seqlock
        // readers of the old line.
        fence();
        fetch_add32(cache.set_lock(first),
                    (insertions << 4 | (way + 1) % NVM_ARRAY_WAYS << 1) - set_lock - 1);
        cache.count_miss();
        if (evicted & kValid) add64(NVM_AT(cache.counter_shard(), nvm_array_counts, evictions), 1);
        return true;
    }
};

}  // namespace detail
}  // namespace nvm
