// SPDX-License-Identifier: BSD-2-Clause
// A table's cache: set-associative, with one row in a slot. Its steps go around a plain gather.
//  1. PROBE looks each position's row up, and counts how often rows are wanted.
//  2. row_copy.cu copies the rows that were found.
//  3. CONFIRM checks that their tags are unchanged, as a seqlock's reader does, since a gather on
//     another stream may have replaced them. The plain gather then reads the other positions.
//  4. ADMIT copies those rows from the caller's memory into the cache. As in TinyLFU, a row gets a
//     slot only if it is wanted at least as often as the row that it would replace.
// After a scatter of the table's own on this GPU, EVICT takes its rows out. For any other write,
// the host suspends the cache, and CLEAR takes a range of rows out before it resumes.
//
// The frequencies are only a hint, so threads update them without atomics, and lose some counts.
#include "indices.cuh"
#include "nvm/detail/sets.cuh"

namespace {

using namespace nvm::detail;

using Params = nvm_row_cache_params;

constexpr u32 kWays = NVM_ARRAY_WAYS;
constexpr u64 kNotCacheable = ~0ull << kLineShift;
// With a low ceiling, a hit on a hot row stores nothing, and a row that is no longer wanted soon
// loses its slot.
constexpr u32 kHighestFrequency = 15;
constexpr u32 kMissesPerHalving = 64;

struct Set {
    u64 address;

    NVM_FN Set(const Params& params, u32 slot)
        : address(params.sets + u64{slot / kWays} * sizeof(nvm_row_set)) {}

    NVM_FN u64 tag(u32 way) const { return address + way * sizeof(u64); }
    NVM_FN u64 lock() const { return NVM_AT(address, nvm_row_set, lock); }
    NVM_FN u64 counter(u32 number) const {
        return NVM_AT(address, nvm_row_set, frequencies[number]);
    }

    // The number of the counter that a row has while it is not cached.
    static NVM_FN u32 hashed(u64 row) {
        return kWays + multiply_high(row * 0x9e3779b97f4a7c15, NVM_ROW_FREQUENCIES - kWays);
    }

    NVM_FN u32 frequency(u32 number) const {
        unsigned char value;
        load_data_racy(counter(number), value);
        return value;
    }

    NVM_FN void set_frequency(u32 number, u32 value) const {
        store_byte_racy(counter(number), value);
    }

    NVM_FN void count_use(u32 number) const {
        const u32 value = frequency(number);
        if (value < kHighestFrequency) set_frequency(number, value + 1);
    }

    // Old uses count for less and less, as long as there are misses.
    NVM_FN void count_miss() const {
        if (fetch_add32(NVM_AT(address, nvm_row_set, misses), 1) % kMissesPerHalving) return;
        NVM_NO_UNROLL
        for (u32 number = 0; number < NVM_ROW_FREQUENCIES; ++number)
            set_frequency(number, frequency(number) / 2);
    }

    // The way whose tag names `row`, and that tag.
    NVM_FN Lookup find(u64 row) const { return scan_tags<names>(tag(0), 0, row); }
};

NVM_FN u32 first_slot(const Params& params, u64 row) {
    return home_slot(row, params.set_count, params.reciprocal) / kWays * kWays;
}

NVM_FN bool is_cacheable(const Row& row) {
    return row.kind == Row::kData && row.index < kNotCacheable >> kLineShift;
}

NVM_FN u64 counter_shard(const Params& params) {
    return params.counter_shards +
           warp_index() % NVM_ARRAY_COUNTER_SHARDS * sizeof(nvm_array_counts);
}

// The warp adds the number of lanes that `vote` to a counter.
NVM_FN void count_votes(u64 counter, bool vote) {
    const u32 votes = Group{~0u}.ballot(vote);
    if (votes && !lane()) add64(counter, count_ones(votes));
}

NVM_FN nvm_row_probe probe(const Params& params, u64 position) {
    const Row row = find_row(params.batch, position, false);
    if (!is_cacheable(row)) return {kNotCacheable, 0, 0};
    const u32 first = first_slot(params, row.index);
    const Set set(params, first);
    const u32 scatters = load32(set.lock()) & ~1u;
    // ADMIT turns away a row whose count of scatters is out of date.
    if (load32(params.suspended)) return {row.index << kLineShift, first, scatters - 2};
    const auto [way, tag] = set.find(row.index);
    set.count_use(tag ? way : Set::hashed(row.index));
    if (tag & kValid) return {tag, first + way, scatters};
    return {row.index << kLineShift, first, scatters};
}

// What PROBE left for a position, which may be past the last.
NVM_FN nvm_row_probe probed(const Params& params, u64 position) {
    if (position >= params.batch.count) return {kNotCacheable, 0, 0};
    return item<nvm_row_probe>(params.probes, position);
}

NVM_FN void confirm(const Params& params, u64 position) {
    const nvm_row_probe found = probed(params, position);
    const bool is_hit =
        found.tag & kValid && load64(Set(params, found.slot).tag(found.slot % kWays)) == found.tag;
    if (position < params.batch.count) item<unsigned char>(params.served, position) = is_hit;
    count_votes(NVM_AT(counter_shard(params), nvm_array_counts, hits), is_hit);
    count_votes(NVM_AT(counter_shard(params), nvm_array_counts, misses),
                !is_hit && found.tag != kNotCacheable);
}

// The way that a row deserves.
struct Victim {
    u32 way = kWays;  // or none
    u64 tag = 0;
    u32 frequency;  // the row's

    NVM_FN Victim(const Params& params, Set set, u64 row)
        : frequency(set.frequency(Set::hashed(row))) {
        u32 lowest = frequency + 2;
        NVM_NO_UNROLL
        for (u32 other = 0; other < params.ways; ++other) {
            const u64 other_tag = load64(set.tag(other));
            const u32 worth = is_empty(other_tag) ? 0 : set.frequency(other) + 1;
            if (names(other_tag, row)) {
                way = kWays;
                return;
            }
            if (worth < lowest) lowest = worth, way = other, tag = other_tag;
        }
    }

    NVM_FN bool exists() const { return way < kWays; }
    NVM_FN bool is_free() const { return exists() && is_empty(tag); }
};

// In each round a lane tries its set's lock, and the warp copies the rows of those that got one.
// No lane waits while it has a lock. Only a row that has an empty slot tries again.
NVM_FN void admit(const Params& params, u64 position) {
    const nvm_gather_batch& batch = params.batch;
    const Group warp = {~0u};
    const nvm_row_probe miss = probed(params, position);
    bool tries = miss.tag != kNotCacheable && !(miss.tag & kValid);
    const u64 row = miss.tag >> kLineShift;
    const Set set(params, miss.slot);
    for (bool is_first = true; warp.ballot(tries); is_first = false) {
        bool has_lock = false;
        if (tries) {
            const Victim victim(params, set, row);
            // After a scatter to this set since PROBE, the row that was read may be out of date.
            const u32 lock = victim.exists()
                                 ? compare_swap32(set.lock(), miss.scatters, miss.scatters | 1)
                                 : miss.scatters + 2;
            has_lock = lock == miss.scatters;
            tries = lock == (miss.scatters | 1) && victim.is_free();
            if (is_first && !victim.is_free()) set.count_miss();
        }
        u32 way = kWays;
        bool evicts = false;
        if (has_lock) {
            // Acquires the tags and rows of the lock's last holder.
            fence_acquire();
            const Victim victim(params, set, row);
            way = victim.way;
            if (victim.exists()) {
                const u64 tag = arriving(row, version_of(victim.tag) + 1);
                evicts = exchange64(set.tag(way), tag) & kValid;
                set.set_frequency(way, victim.frequency);
                set.set_frequency(Set::hashed(row), 0);
                // The old row's tag must go before its data does, for CONFIRM.
                fence();
            }
        }
        // That order must hold for the lanes that copy,
        warp.sync();
        copy_rows(params.slots + (u64{miss.slot} + way) * params.slot_bytes,
                  batch.memory + position * batch.stride, way < kWays ? batch.row_bytes : 0);
        // and the next fence must cover their stores.
        warp.sync();
        if (way < kWays) {
            // Releases the row to PROBE.
            fence();
            add64(set.tag(way), kValid - kArriving);
        }
        if (has_lock) {
            // Releases the tag to the lock's next holder.
            fence();
            fetch_add32(set.lock(), ~0u);
        }
        count_votes(NVM_AT(counter_shard(params), nvm_array_counts, evictions), evicts);
        if (warp.ballot(tries)) sleep_ns(256);
    }
}

// Counts a scatter to `set`, which turns away every row that was read before it. A holder of the
// set's lock may be admitting one already, and is waited for.
NVM_FN void count_scatter(Set set) {
    for (u32 lock = fetch_add32(set.lock(), 2); lock & 1; lock = load32(set.lock())) sleep_ns(256);
    // Acquires that holder's tag.
    fence_acquire();
}

NVM_FN void clear(const Params& params, u32 number) {
    const Set set(params, number * kWays);
    count_scatter(set);
    for (u32 way = 0; way < params.ways; ++way) {
        const u64 tag = load64(set.tag(way)), row = tag >> kLineShift;
        if (!(tag & kValid) || row < params.first_row || row >= params.end_row) continue;
        compare_swap64(set.tag(way), tag, tag & ~kValid);
    }
}

NVM_FN void evict(const Params& params, u64 position) {
    const Row row = find_row(params.batch, position, false);
    if (!is_cacheable(row)) return;
    const Set set(params, first_slot(params, row.index));
    count_scatter(set);
    const auto [way, tag] = set.find(row.index);
    // If the tag changes first, the row has been replaced. An arriving one was read after the
    // write.
    if (tag & kValid) compare_swap64(set.tag(way), tag, tag & ~kValid);
}

}  // namespace

NVM_KERNEL(nvm_row_cache, nvm_row_cache_params, params) {
    const nvm_gather_batch& batch = params.batch;
    if (thread_index() >= params.threads) return;
    const u64 first = thread_index(), positions = batch.count, step = params.threads;
    switch (params.step) {
        case NVM_ROW_PROBE:
            if (!first) item(batch.failure_flag, 0) = 0;
            for (u64 i = first; i < positions; i += step)
                item<nvm_row_probe>(params.probes, i) = probe(params, i);
            break;
        case NVM_ROW_CONFIRM:
            for (u64 i = first; i - lane() < positions; i += step) confirm(params, i);
            break;
        case NVM_ROW_ADMIT:
            // After a failed read, some positions have no row. The fault record says so too, but
            // every warp would have to read it over PCIe.
            if (item(batch.failure_flag, 0)) break;
            for (u64 i = first; i - lane() < positions; i += step) admit(params, i);
            break;
        case NVM_ROW_CLEAR:
            for (u64 i = first; i < params.set_count; i += step) clear(params, i);
            break;
        default:
            for (u64 i = first; i < positions; i += step) evict(params, i);
    }
}
