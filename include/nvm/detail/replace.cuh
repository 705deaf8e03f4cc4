// SPDX-License-Identifier: BSD-2-Clause
// Looking through a set for a line, and making room for one that is not there.
//
// The victim is chosen by a clock. An insertion takes the set's turn, which succeeds only if there
// has been none since the look; so a line is never in two slots. Nothing here waits.
#pragma once

#include "nvm/detail/errand.cuh"

namespace nvm {
namespace detail {

constexpr u32 kAllWays = (1u << NVM_ARRAY_WAYS) - 1;
static_assert(NVM_ARRAY_WAYS == 8, "a turn has three bits for the hand");

// What a set looked like. Each mask has a bit for each way.
struct Look {
    u32 first;  // its first slot
    u32 turn;
    u64 found = 0;  // the line's tag, if it is there,
    u32 slot = 0;   // and its slot
    u32 empty = 0;
    u32 used = 0;
    u32 idle = 0;  // with no pin, and open or parked
    u32 parked = 0;
    u32 dirty = 0;
    u32 stuck = 0;

    NVM_FN Look(Cache cache, u64 line) : first(cache.set_of(here(line))) {
        // Acquires the tags of the insertions so far.
        turn = acquire32(cache.turn(first));
        NVM_UNROLL
        for (u32 way = 0; way < NVM_ARRAY_WAYS; way += 2) {
            const Chunk tags = load_pair(cache.set(first) + way * sizeof(u64));
            const u64 gates =
                load64(NVM_AT(cache.set(first), nvm_array_set, gates) + way * sizeof(u32));
            note(way, line, tags.low, static_cast<u32>(gates));
            note(way + 1, line, tags.high, gates >> 32);
        }
    }

    // Gives `errand` one of this `kind` for the line, or one that will free a slot, or none if it
    // must be tried again. A prefetch takes only a slot that needs no waiting for. Returns whether
    // another thread was in the way, which it will not be for long.
    NVM_FN bool make_room(Cache cache, u64 line, Errand::Kind kind, Errand& errand) const {
        if (turn & 1) return true;
        // A line that the drive has refused is tried again only when there is no other.
        u32 choices = idle & (stuck == kAllWays ? kAllWays : ~stuck);
        if (kind == Errand::kPark) choices &= ~(parked | dirty);
        // An empty slot that is in use has just been taken, perhaps for this very line.
        if (empty) choices &= empty & ~(parked | dirty);
        if (!choices) return empty;
        const u32 best = choices & ~used ? choices & ~used : choices;
        const u32 hand = turn >> 1 & 7;
        const u32 steps = lowest_one((best | best << NVM_ARRAY_WAYS) >> hand);
        const u32 way = (hand + steps) % NVM_ARRAY_WAYS;
        if (parked >> way & 1) {
            return !errand.adopt(cache, first + way, NVM_GATE_CLOSED | NVM_GATE_PARKED);
        }
        if (dirty >> way & 1) {
            return !errand.clean(cache, first + way,
                                 NVM_GATE_DIRTY | (stuck >> way & 1 ? NVM_GATE_STUCK : 0));
        }
        // With no unused line, the hand has been all the way round.
        const u32 arc = ((1u << steps) - 1) << hand;
        const u32 passed = used >> way & 1 ? kAllWays : arc | arc >> NVM_ARRAY_WAYS;
        if (!insert(cache, line, way, kind)) return true;
        errand = {kind, first + way};
        NVM_NO_UNROLL
        for (u32 ways = passed & used & ~(1u << way); ways; ways &= ways - 1) {
            clear_bits64(cache.tag(first + lowest_one(ways)), kUsed);
        }
        return false;
    }

private:
    NVM_FN void note(u32 way, u64 line, u64 tag, u32 gate) {
        const u32 bit = 1u << way;
        if (names(tag, line)) found = tag, slot = first + way;
        if (!(tag & (kArriving | kValid))) empty |= bit;
        if (tag & kUsed) used |= bit;
        if (gate & NVM_GATE_PARKED) parked |= bit;
        if (gate & NVM_GATE_DIRTY) dirty |= bit;
        if (gate & NVM_GATE_STUCK) stuck |= bit;
        const u32 holders =
            gate & NVM_GATE_PARKED ? NVM_GATE_PINS : NVM_GATE_PINS | NVM_GATE_CLOSED;
        if (!(gate & holders)) idle |= bit;
    }

    NVM_FN bool insert(Cache cache, u64 line, u32 way, Errand::Kind kind) const {
        if (compare_swap32(cache.turn(first), turn, turn | 1) != turn) return false;
        const u32 closed = NVM_GATE_CLOSED | (kind == Errand::kBlank ? NVM_GATE_DIRTY : 0) |
                           (kind == Errand::kPark ? 0 : 1);
        if (compare_swap32(cache.gate(first + way), 0, closed)) {
            fetch_add32(cache.turn(first), ~0u);
            return false;
        }
        // Acquires the last use of the slot, and its tag.
        fence_acquire();
        const u32 insertions = (turn >> 4) + 1;
        // A prefetched line must last until it is wanted, so it starts with a second chance.
        const u64 tag = line << kLineShift | (insertions & kVersionMask) << kVersionShift |
                        kArriving | (kind == Errand::kPark ? kUsed : 0);
        const u64 evicted = exchange64(cache.tag(first + way), tag);
        // Releases the tag to the next insertion; and puts it before the new data, for those who
        // are peeking at the old.
        fence();
        fetch_add32(cache.turn(first),
                    (insertions << 4 | (way + 1) % NVM_ARRAY_WAYS << 1) - turn - 1);
        add64(NVM_AT(cache.tally(), nvm_array_counts, misses), 1);
        if (evicted & kValid) add64(NVM_AT(cache.tally(), nvm_array_counts, evictions), 1);
        return true;
    }
};

}  // namespace detail
}  // namespace nvm
