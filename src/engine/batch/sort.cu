// SPDX-License-Identifier: BSD-2-Clause
// Puts a batch's distinct rows in the order of their addresses. A GPU translates only some 40
// million scattered host addresses a second, and a drive can read neighbours with one command.
//
// It is a counting sort with about as many buckets as indices, and no order inside a bucket.
//  1. CLEAR empties the hash table and the buckets.
//  2. For a write, CLAIM makes each row's last position its owner. If an index names no row, the
//     batch is refused, and then has no rows.
//  3. COUNT enters each row in the hash table. The first position to do so owns the row. It
//     decides whether the row is read in place or by command, and takes a rank in its bucket.
//  4. SCAN and SCAN_SEGMENTS turn the buckets' sizes into their starts.
//  5. SCATTER writes each owner's position at its bucket's start plus its rank.
//  6. Once a read's rows have arrived, REPEAT copies each from its owner to its other positions.
#include "indices.cuh"

namespace {

using namespace nvm::detail;

// Keys of the positions that own no row.
constexpr u32 kRepeat = ~0u, kNoRow = ~1u;

// Enters the row at `position` unless it is there, and returns its slot's address.
NVM_FN u64 enter(const nvm_sort_params& params, u32 position, u64 index) {
    // Fibonacci hashing and linear probing. The table is at most half full.
    for (u32 slot = index * 0x9e3779b97f4a7c15 >> (64 - params.owner_bits);; ++slot) {
        const u64 at = params.owners + (slot & ((1u << params.owner_bits) - 1)) * sizeof(u32);
        u32 owner = load32(at);
        if (!owner) owner = compare_swap32(at, 0, position + 1);
        if (!owner || load_integer(params.batch.indices, owner - 1) == index) return at;
    }
}

NVM_FN void claim(const nvm_sort_params& params, u32 position) {
    const Row row = find_row(params.batch, position, true);
    if (row.kind == Row::kNone) return store32(params.refused, 1);
    const u64 at = enter(params, position, row.index);
    for (u32 owner = load32(at); owner <= position; owner = load32(at)) {
        compare_swap32(at, owner, position + 1);
    }
}

NVM_FN void count(const nvm_sort_params& params, u32 position) {
    const nvm_gather_batch& batch = params.batch;
    const Row row = find_row(batch, position, true);
    u32 key = kNoRow, rank = 0;
    if (row.kind != Row::kNone && !item(params.refused, 0)) {
        key = kRepeat;
        rank = load32(enter(params, position, row.index)) - 1;
    }
    if (key == kRepeat && rank == position) {
        const bool has_data = row.kind == Row::kData;
        const u64 end = row.start + (has_data ? batch.row_bytes : 0);
        key = has_data ? row.index >> params.row_shift : 0;
        if (!is_in_place(batch, row.start, end)) key += params.buckets;
        rank = fetch_add32(params.sizes + key * sizeof(u32), 1);
    }
    item(params.keys, position) = key;
    item(params.ranks, position) = rank;
}

// The warp replaces `length` items with the sum of those before each, and returns the sum of all.
NVM_FN u32 scan(u64 array, u32 length) {
    const Group warp = {~0u};
    u32 total = 0;
    for (u32 first = 0; first < length; first += 32) {
        const u32 at = first + lane(), own = at < length ? item(array, at) : 0;
        const u32 sum = sum_up_to_lane(own);
        if (at < length) item(array, at) = total + sum - own;
        total += warp.shfl(31, sum);
    }
    return total;
}

NVM_FN void repeat(const nvm_sort_params& params, u64 position) {
    const nvm_gather_batch& batch = params.batch;
    const bool repeats = position < batch.count && item(params.keys, position) == kRepeat;
    const u64 owner = repeats ? item(params.ranks, position) : 0;
    copy_rows(batch.memory + position * batch.stride, batch.memory + owner * batch.stride,
              repeats ? batch.row_bytes : 0);
}

}  // namespace

NVM_KERNEL(nvm_gather_sort, nvm_sort_params, params) {
    if (thread_index() >= params.threads) return;
    const u64 positions = params.batch.count, first = thread_index(), step = params.threads;
    const u32 segments = 2 * params.buckets / NVM_SORT_SEGMENT;
    switch (params.step) {
        case NVM_SORT_CLEAR:
            for (u64 i = first; i < 1u << params.owner_bits; i += step) item(params.owners, i) = 0;
            for (u64 i = first; i < 2 * params.buckets; i += step) item(params.sizes, i) = 0;
            if (!first) item(params.refused, 0) = 0;
            break;
        case NVM_SORT_CLAIM:
            for (u64 i = first; i < positions; i += step) claim(params, i);
            break;
        case NVM_SORT_COUNT:
            for (u64 i = first; i < positions; i += step) count(params, i);
            break;
        case NVM_SORT_SCAN:
            for (u64 i = first / 32; i < segments; i += step / 32) {
                const u32 sum = scan(params.sizes + i * NVM_SORT_SEGMENT * 4, NVM_SORT_SEGMENT);
                if (!lane()) item(params.segments, i) = sum;
            }
            break;
        case NVM_SORT_SCAN_SEGMENTS:
            // The item after the last segment's gets the sum of all.
            if (first < 32) scan(params.segments, segments + 1);
            break;
        case NVM_SORT_SCATTER:
            for (u64 i = first; i < positions; i += step) {
                const u32 key = item(params.keys, i);
                if (key >= kNoRow) continue;
                const u32 start =
                    item(params.segments, key / NVM_SORT_SEGMENT) + item(params.sizes, key);
                item(params.batch.order, start + item(params.ranks, i)) = i;
            }
            break;
        default:
            for (u64 i = first; i - lane() < positions; i += step) repeat(params, i);
    }
}
