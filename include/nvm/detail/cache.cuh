// SPDX-License-Identifier: BSD-2-Clause
// An array's cache: where its parts are, and how a line is found and read without a lock.
//
// The cache is set-associative. A slot has a tag, which names its line, and a line state, which
// any number of threads may pin or one thread may lock. Only the thread that has locked a slot
// replaces its line, fills it or writes it back. A hit is a seqlock read: tag, data, tag again.
#pragma once

#include "nvm/array_layout.h"
#include "nvm/detail/sets.cuh"
#include "nvm/device.cuh"

namespace nvm {
namespace detail {

// The first bytes of `from` as another type. NVRTC has no <bit>.
template <class To, class From>
NVM_FN To recast(const From& from) {
    union Both {
        From from;
        To to;
        NVM_FN explicit Both(const From& value) : from(value) {}
    };
    return Both(from).to;
}

enum class Call : u32 { kGet, kSet, kRead, kWrite, kPrefetch, kFlush, kAdd };

struct Cache {
    ArrayView array;

    // The lanes that make this call on this array together. Each instance of a template is a site
    // of its own.
    NVM_FN Group partition(Call call, u32 item_bytes) const {
        return Group::labeled_partition(
            static_cast<Site>(item_bytes * 16 + 8 + static_cast<u32>(call)), array.sets());
    }

    NVM_FN u32 line_bytes() const { return 1u << array.line_shift(); }
    NVM_FN u32 slots() const { return array.set_count() * NVM_ARRAY_WAYS; }

    // A position counts bytes from the start of line 0.
    NVM_FN u64 line_of(u64 position) const { return position >> array.line_shift(); }
    NVM_FN u32 within(u64 position) const {
        return static_cast<u32>(position) & (line_bytes() - 1);
    }

    // Whether the whole array fits the cache, which then never evicts a line.
    NVM_FN bool has_room_for_all() const {
        return DriveView(array.drive()).flags() & NVM_FLAG_ROOM_FOR_ALL;
    }

    // The slot that a line takes if that is empty, as it is where there is room for all.
    NVM_FN u32 home_of(u64 line) const {
        return home_slot(line, array.set_count(), array.reciprocal());
    }

    // The first slot of a line's set.
    NVM_FN u32 set_of(u64 line) const { return home_of(line) & ~(NVM_ARRAY_WAYS - 1u); }

    NVM_FN u64 set(u32 slot) const {
        return array.sets() + u64{slot / NVM_ARRAY_WAYS} * sizeof(nvm_array_set);
    }

    NVM_FN u64 tag(u32 slot) const { return set(slot) + slot % NVM_ARRAY_WAYS * sizeof(u64); }

    NVM_FN u64 state(u32 slot) const {
        return NVM_AT(set(no_hoist(slot)), nvm_array_set, states) +
               slot % NVM_ARRAY_WAYS * sizeof(u32);
    }

    NVM_FN u64 set_lock(u32 slot) const { return NVM_AT(set(slot), nvm_array_set, set_lock); }
    NVM_FN u64 data(u32 slot) const {
        return array.slots().data() + (u64{slot} << array.line_shift());
    }

    NVM_FN u64 line_io(u32 slot) const {
        return array.line_ios() + u64{no_hoist(slot)} * sizeof(nvm_array_line_io);
    }

    NVM_FN u64 stop_flag() const { return NVM_AT(array.fault(), nvm_array_fault, stopped); }

    NVM_FN u64 counter_shard() const {
        return array.counter_shards() +
               processor() % NVM_ARRAY_COUNTER_SHARDS * sizeof(nvm_array_counts);
    }

    NVM_FN void count_hits(u32 hits) const {
        if (hits) add64(NVM_AT(counter_shard(), nvm_array_counts, hits), hits);
    }

    NVM_FN void count_miss() const { add64(NVM_AT(counter_shard(), nvm_array_counts, misses), 1); }

    // Keeps the first refusal of a launch for the host, and returns its code.
    NVM_FN u32 refuse(u32 code, u64 first, u64 count, u32 item_bytes) const {
        const u64 fault = array.fault();
        if (!compare_swap32(NVM_AT(fault, nvm_array_fault, code), 0, code)) {
            store64(NVM_AT(fault, nvm_array_fault, first), first);
            store64(NVM_AT(fault, nvm_array_fault, count), count);
            store64(NVM_AT(fault, nvm_array_fault, item_bytes), item_bytes);
        }
        return code;
    }

    NVM_FN u64 failed_write() const { return NVM_AT(array.fault(), nvm_array_fault, failed_write); }

    // The status of a write-back that failed since the last flush, or 0. It fails the launch too.
    NVM_FN u32 take_failed_write() const {
        const u32 status = exchange64(failed_write(), 0);
        if (status) refuse(NVM_DRIVE_ERROR, status, 0, 0);
        return status;
    }

    // If the slot has moved on meanwhile, another line gets a second chance, which does no harm.
    NVM_FN void mark_used(u32 slot, u64 seen) const {
        if (!(seen & kUsed)) fetch_or64(tag(slot), kUsed);
    }

    // Ends a seqlock read: whether the data loaded since the tag was `seen` is that line's.
    NVM_FN bool is_unchanged(u32 slot, u64 seen) const {
        // A slot's tag changes before its data does, so the data must be read before the tag.
        fence_acquire();
        return !((load64(tag(slot)) ^ seen) & ~kUsed);
    }

    // Lanes that want one line load the same addresses, which is one access.
    NVM_FN Lookup find(u64 line) const {
        const u32 first = set_of(line);
        const Lookup found = scan_tags<holds>(set(first), first, line);
        // Acquires the data, which was released to the tag.
        fence_acquire();
        return found;
    }

    // find() for a whole warp that wants one line: each lane probes one tag.
    NVM_FN Lookup find_together(u64 line) const {
        const Group warp = {~0u};
        const u32 first = set_of(line);
        const u64 own = load64(set(first) + lane() % NVM_ARRAY_WAYS * sizeof(u64));
        const u32 holders = warp.ballot(holds(own, line));
        if (!holders) return {first, 0};
        // The lane that saw the tag acquires the data for all.
        fence_acquire();
        warp.sync();
        return {first + lowest_one(holders) % NVM_ARRAY_WAYS, warp.shfl(lowest_one(holders), own)};
    }

    // Reads one word for each lane that has `wanted` set, if its line is cached. It takes no lock,
    // so readers of one line do not contend.
    template <class Word>
    NVM_FN bool read_cached(Group all, bool wanted, u64 position, Word& word) const {
        const u64 line = line_of(position);
        const bool like_leader = line == all.shfl_leader(line);
        const bool together = all.ballot(wanted && like_leader) == ~0u;
        const auto [slot, seen] = together ? find_together(line) : wanted ? find(line) : Lookup{};
        if (!seen) return false;
        load_data_racy(data(slot) + within(position), word);
        if (!is_unchanged(slot, seen)) return false;
        mark_used(slot, seen);
        return true;
    }

    // Reads one word of an array that fits its cache, if its line is in its home slot. Such a cache
    // evicts nothing, so the tag is loaded only once. `is_dense` says that the warp is likely to be
    // reading consecutive words.
    template <class Word>
    NVM_FN bool read_at_home(u64 position, bool is_dense, Word& word) const {
        const u32 line = static_cast<u32>(line_of(position));
        const u32 slot =
            home_in_lap(line / NVM_ARRAY_WAYS, line % NVM_ARRAY_WAYS, array.set_count());
        const u64 at = data(slot) + within(position);
        // The data's latency then overlaps the tag's. For scattered words it would fetch too much.
        if (is_dense) prefetch_l2(at);
        // Acquires the data, which was released to the tag.
        if (!holds(acquire64(tag(slot)), line)) return false;
        load_data(at, word);
        return true;
    }
};

}  // namespace detail
}  // namespace nvm
