// SPDX-License-Identifier: BSD-2-Clause
// A cache whose rows are used where they are. Any row can have any slot, and those that have lately
// been wanted least make room. An acquire or a prefetch has these steps:
//  1. BEGIN takes the cache's lock, which the call keeps until its last step.
//  2. FIND gives each distinct row an owner among its positions. The owner looks the row up, and
//     either holds its slot or lists it as a miss.
//  3. COUNT makes a histogram of the scores of a window of slots, apart from those that are held.
//  4. EVICT empties as many of the lowest as there are misses.
//  5. ASSIGN gives those slots to the misses, and lists the ranges that will fill them.
//     A plain batch of ranges then reads those.
//  6. END writes the slots' numbers out. After a failed read it empties the new slots again.
//
// The index only leads to a slot, whose own record says what it has. A row that finds its set of
// the index full still has its slot for this call, and is a miss in the next.
#include "indices.cuh"
#include "nvm/detail/sets.cuh"

namespace {

using namespace nvm::detail;

using Params = nvm_slot_params;

constexpr u32 kWays = NVM_ARRAY_WAYS;
constexpr u32 kNone = ~0u;
constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;

#define STATE(field) NVM_AT(params.state, nvm_slot_state, field)
#define CALL(field) NVM_AT(params.call, nvm_slot_call, field)

NVM_FN nvm_slot& slot_at(const Params& params, u32 slot) {
    return item<nvm_slot>(params.slots, slot);
}

NVM_FN u64 entry_at(const Params& params, u32 entry) { return params.index + u64{entry} * 4; }

NVM_FN u32 home_of(const Params& params, u64 row) {
    return home_slot(row, params.set_count, params.reciprocal);
}

// What BEGIN has found, which no later step changes.
struct Moment {
    u32 generation;
    u32 acquire;
    u32 period;

    NVM_FN explicit Moment(const Params& params)
        : generation(load32(CALL(generation))),
          acquire(load32(CALL(acquire))),
          period(load32(CALL(period))) {}

    // Whether the slot has a row, and that is what the file has.
    NVM_FN bool is_current(const nvm_slot& slot) const {
        return slot.generation == generation && generation % 2 == 0;
    }

    NVM_FN u32 decayed(nvm_row_uses uses) const {
        return uses.count >> min<u32>((period - uses.period) & 0xffff, 16);
    }

    NVM_FN nvm_row_uses with_one_more(nvm_row_uses uses) const {
        return {static_cast<unsigned short>(min<u32>(decayed(uses) + 1, NVM_SLOT_MOST_USES)),
                static_cast<unsigned short>(period)};
    }

    // The lowest goes first. A slot that is held has none.
    NVM_FN u32 score(const nvm_slot& slot) const {
        if (slot.generation && slot.held_by == acquire) return kNone;
        return is_current(slot) ? min<u32>(1 + decayed(slot.uses), NVM_SLOT_SCORES - 1) : 0;
    }
};

// A word of the history has the uses of the row whose fingerprint is in its upper half.
NVM_FN u64 fingerprint(u64 row) { return (row + 1) * kGoldenRatio >> 32; }

NVM_FN void remember(const Params& params, u64 row, nvm_row_uses uses) {
    store64(params.history + u64{home_of(params, row)} * 8,
            fingerprint(row) << 32 | u32{uses.period} << 16 | uses.count);
}

NVM_FN nvm_row_uses recall(const Params& params, u64 row) {
    const u64 word = load64(params.history + u64{home_of(params, row)} * 8);
    if (word >> 32 != fingerprint(row)) return {};
    return {static_cast<unsigned short>(word), static_cast<unsigned short>(word >> 16)};
}

// A prefetch runs on a stream of the library's, which a graph's replay cannot wait for. So an
// acquire waits for one here. A prefetch is only a hint, and waits for nothing.
NVM_FN bool take_lock(const Params& params) {
    for (const u64 start = now_ns();; sleep_ns(1024)) {
        const u32 holder = compare_swap32(STATE(lock), 0, params.kind);
        if (!holder) return true;
        if (params.kind == NVM_SLOT_PREFETCH) return false;
        if (holder == NVM_SLOT_ACQUIRE || now_ns() - start > params.timeout_ns) {
            store64(NVM_AT(params.batch.fault, nvm_gather_fault, overlaps), 1);
            return false;
        }
    }
}

NVM_FN void begin(const Params& params) {
    for (u32 i = thread_index(); i < 1u << params.owner_bits; i += params.threads)
        store32(params.owners + u64{i} * 4, 0);
    for (u32 i = thread_index(); i < NVM_SLOT_SCORES; i += params.threads)
        store32(CALL(histogram[i]), 0);
    if (thread_index()) return;
    for (u64 word = CALL(distinct); word < CALL(histogram); word += 4) store32(word, 0);
    const bool has_lock = take_lock(params);
    store32(CALL(has_lock), has_lock);
    if (!has_lock) return;
    // Acquires the cache from the lock's last holder.
    fence();
    const u32 acquire = load32(STATE(acquires)) + (params.kind == NVM_SLOT_ACQUIRE);
    const u64 uses = load64(STATE(hits)) + load64(STATE(misses));
    store32(STATE(acquires), acquire);
    store32(CALL(acquire), acquire);
    store32(CALL(generation), load32_system(STATE(generation)));
    store32(CALL(period), uses / (u64{NVM_SLOT_HALF_LIFE} * params.slot_count));
    store32(CALL(hand), load32(STATE(hand)));
}

// The first position to ask for `row` owns it. Returns that position.
NVM_FN u32 claim(const Params& params, u32 position, u64 row) {
    const u32 mask = (1u << params.owner_bits) - 1;
    for (u32 at = row * kGoldenRatio >> (64 - params.owner_bits);; at = (at + 1) & mask) {
        const u32 found = compare_swap32(params.owners + u64{at} * 4, 0, position + 1);
        if (!found) return position;
        if (load_integer(params.batch.indices, found - 1) == row) return found - 1;
    }
}

// The slot that has `row`, if any does. An old copy of the row leaves the index.
NVM_FN u32 look_up(const Params& params, const Moment& now, u64 row) {
    const u32 home = home_of(params, row);
    for (u32 way = 0; way < kWays; ++way) {
        const u64 entry = entry_at(params, home ^ way);
        const u32 slot = load32(entry) - 1;
        if (slot == kNone || slot_at(params, slot).row != row) continue;
        if (now.is_current(slot_at(params, slot))) return slot;
        store32(entry, 0);
    }
    return kNone;
}

NVM_FN void find(const Params& params, const Moment& now, u32 position) {
    const Row row = find_row(params.batch, position, true);
    const u32 owner = row.kind == Row::kData ? claim(params, position, row.index) : kNone;
    item(params.owner_of, position) = owner;
    if (owner != position) return;
    fetch_add32(CALL(distinct), 1);
    const u32 found = look_up(params, now, row.index);
    item(params.slot_of, position) = found == kNone ? 0 : found;
    if (found == kNone) {
        item<nvm_slot_miss>(params.missed, fetch_add32(CALL(misses), 1)) = {row.index, position};
        return;
    }
    nvm_slot& slot = slot_at(params, found);
    slot.held_by = now.acquire;
    if (!slot.is_prefetched) {
        slot.uses = now.with_one_more(slot.uses);
        add64(STATE(hits), 1);
    }
    slot.is_prefetched = params.kind == NVM_SLOT_PREFETCH;
}

NVM_FN u32 slot_in_window(const Params& params, u32 number) {
    return (u64{load32(CALL(hand))} + number) % params.slot_count;
}

// The victims are all slots with a lower score than `score`, and some with just that.
struct Threshold {
    u32 score = 0;
    u32 below = 0;
    u32 victims;

    NVM_FN explicit Threshold(const Params& params)
        : victims(min(load32(CALL(misses)), params.most_misses)) {
        for (; score < NVM_SLOT_SCORES; ++score) {
            const u32 level = load32(CALL(histogram[score]));
            if (below + level >= victims) return;
            below += level;
        }
        victims = below;
    }
};

NVM_FN void leave_index(const Params& params, u32 slot) {
    compare_swap32(entry_at(params, slot_at(params, slot).entry), slot + 1, 0);
}

NVM_FN void evict(const Params& params, const Moment& now) {
    const Threshold threshold(params);
    if (!thread_index()) {
        store32(CALL(filled), threshold.victims);
        store32(STATE(hand), slot_in_window(params, params.window));
    }
    for (u32 i = thread_index(); i < params.window; i += params.threads) {
        const u32 number = slot_in_window(params, i);
        const nvm_slot slot = slot_at(params, number);
        const u32 score = now.score(slot);
        if (score > threshold.score) continue;
        const u32 rank = score < threshold.score ? fetch_add32(CALL(below), 1)
                                                 : threshold.below + fetch_add32(CALL(level), 1);
        if (rank >= threshold.victims) continue;
        item(params.victims, rank) = number;
        leave_index(params, number);
        if (!now.is_current(slot)) continue;
        remember(params, slot.row, slot.uses);
        add64(STATE(evictions), 1);
    }
}

// Returns the entry that then names `slot`, or any if none is free.
NVM_FN u32 enter_index(const Params& params, u64 row, u32 slot) {
    const u32 home = home_of(params, row);
    for (u32 way = 0; way < kWays; ++way) {
        if (!compare_swap32(entry_at(params, home ^ way), 0, slot + 1)) return home ^ way;
    }
    return home;
}

// Gives a miss its slot, and lists the ranges that fill that.
NVM_FN void assign(const Params& params, const Moment& now, u32 miss, u64 ranges) {
    const auto [row, position] = item<nvm_slot_miss>(params.missed, miss);
    const u32 slot = item(params.victims, miss);
    item(params.slot_of, position) = slot;
    slot_at(params, slot) = {row,
                             now.generation,
                             now.acquire,
                             now.with_one_more(recall(params, row)),
                             enter_index(params, row, slot),
                             params.kind == NVM_SLOT_PREFETCH,
                             0};
    add64(STATE(misses), 1);
    for (u32 number = 0; number < params.part_count; ++number) {
        const nvm_row_part part = item<nvm_row_part>(params.parts, number);
        const u64 offset = params.part_offsets
                               ? item<u64>(params.part_offsets, row * params.part_count + number)
                               : start_of(params.batch, row);
        item<nvm_range>(ranges, number) = {offset, part.bytes, part.place + slot * part.stride, 0};
    }
}

NVM_FN void assign_all(const Params& params, const Moment& now) {
    for (u32 miss = thread_index(); miss < params.most_misses; miss += params.threads) {
        const u64 ranges = params.ranges + u64{miss} * params.part_count * sizeof(nvm_range);
        if (miss < load32(CALL(filled))) {
            assign(params, now, miss, ranges);
            continue;
        }
        for (u32 part = 0; part < params.part_count; ++part) item<nvm_range>(ranges, part) = {};
    }
}

// The first warp does this.
NVM_FN void unlock(const Params& params) {
    const u32 filled = load32(CALL(filled));
    if (params.has_failed || load32(CALL(has_failed))) {
        for (u32 miss = lane(); miss < filled; miss += 32) {
            leave_index(params, item(params.victims, miss));
            slot_at(params, item(params.victims, miss)) = {};
        }
    }
    // The first lane's fence must cover all lanes' stores.
    Group{~0u}.sync();
    if (lane()) return;
    if (params.kind == NVM_SLOT_ACQUIRE && filled < load32(CALL(misses))) {
        const u64 fault = params.batch.fault;
        store64(NVM_AT(fault, nvm_gather_fault, distinct_rows), load32(CALL(distinct)));
        store64(NVM_AT(fault, nvm_gather_fault, slots), params.slot_count);
    }
    // Releases the cache to the lock's next holder.
    fence();
    store32(STATE(lock), 0);
}

// A position that has no slot gets slot 0, so that no kernel of the caller's reads out of bounds.
NVM_FN void answer(const Params& params, bool has_lock) {
    for (u32 i = thread_index(); i < params.batch.count; i += params.threads) {
        const u32 owner = has_lock ? item(params.owner_of, i) : kNone;
        item<u64>(params.batch.memory, i) = owner == kNone ? 0 : item(params.slot_of, owner);
    }
}

NVM_FN void take_step(const Params& params, u32 step) {
    if (step == NVM_SLOT_BEGIN) return begin(params);
    const u32 first = thread_index();
    const bool has_lock = load32(CALL(has_lock));
    const Moment now(params);
    switch (step) {
        case NVM_SLOT_FIND:
            for (u32 i = first; has_lock && i < params.batch.count; i += params.threads)
                find(params, now, i);
            break;
        case NVM_SLOT_COUNT:
            if (!load32(CALL(misses))) break;
            for (u32 i = first; i < params.window; i += params.threads) {
                const u32 score = now.score(slot_at(params, slot_in_window(params, i)));
                if (score != kNone) fetch_add32(CALL(histogram[score]), 1);
            }
            break;
        case NVM_SLOT_EVICT:
            if (load32(CALL(misses))) evict(params, now);
            break;
        case NVM_SLOT_ASSIGN:
            assign_all(params, now);
            break;
        case NVM_SLOT_END:
            if (params.kind == NVM_SLOT_ACQUIRE) answer(params, has_lock);
            if (has_lock && first < 32) unlock(params);
            break;
    }
}

}  // namespace

NVM_KERNEL(nvm_slot_cache, nvm_slot_params, params) {
    if (thread_index() >= params.threads) return;
    NVM_NO_UNROLL
    for (u32 step = params.first_step;; ++step) {
        take_step(params, step);
        if (step == params.last_step) return;
        // A launch with several steps is one block. Each step reads what the one before has stored.
        sync_block();
    }
}
