// SPDX-License-Identifier: BSD-2-Clause
// Puts a batch's distinct rows in the order of their addresses. A GPU translates only some 40
// million scattered host addresses a second, and a drive can read neighbours with one command.
//
// It is a counting sort with about as many buckets as indices, and no order inside a bucket.
//  1. CLEAR empties the hash table and the buckets.
//  2. For a write, CLAIM makes each row's last position its owner. If an index names no row, the
//     batch is refused, and then has no rows.
//  3. COUNT enters each row in the hash table. The first position to do so owns the row. It
//     decides whether the row is read in place, and takes a rank in its bucket. Consecutive rows
//     make a run instead, which its first position owns. Where rows are smaller than a block, an
//     owner takes its rank in the group of its block, whose leader is the first to arrive.
//  4. RANK gives each such group its ranks in its leader's bucket.
//  5. SCAN and SCAN_SEGMENTS turn the buckets' sizes into their starts.
//  6. SCATTER writes each owner's position at its bucket's start plus its rank.
//  7. Once a read's rows have arrived, REPEAT copies each from its owner to its other positions.
#include "indices.cuh"

namespace {

using namespace nvm::detail;

// Keys of the positions that own no row.
constexpr u32 kRepeat = ~0u, kNoRow = ~1u;

// The leader of an owner that is in no group.
constexpr u32 kAlone = ~0u;

// Enters `position` in a hash `table` under `key`, unless another is there under that, and returns
// the slot's address. `key_of` gives the key of a position.
template <class KeyOf>
NVM_FN u64 enter(const nvm_sort_params& params, u64 table, u32 position, u64 key, KeyOf key_of) {
    // Fibonacci hashing and linear probing. The table is at most half full.
    for (u32 slot = key * 0x9e3779b97f4a7c15 >> (64 - params.owner_bits);; ++slot) {
        const u64 at = table + (slot & ((1u << params.owner_bits) - 1)) * sizeof(u32);
        u32 owner = load32(at);
        if (!owner) owner = compare_swap32(at, 0, position + 1);
        if (!owner || key_of(owner - 1) == key) return at;
    }
}

NVM_FN u64 enter_row(const nvm_sort_params& params, u32 position, u64 index) {
    return enter(params, params.owners, position, index,
                 [&](u32 other) { return load_integer(params.batch.indices, other); });
}

// The leader of the group of the block that has byte `start`.
NVM_FN u32 join_group(const nvm_sort_params& params, u32 position, u64 start) {
    const auto block_of = [&](u32 other) {
        return find_row(params.batch, other, false).start >> params.block_shift;
    };
    return load32(enter(params, params.blocks, position, start >> params.block_shift, block_of)) -
           1;
}

// Whether the row at `position` belongs to the run of the one before.
NVM_FN bool continues_run(const nvm_sort_params& params, u64 position) {
    const nvm_gather_batch& batch = params.batch;
    if (!position || position >= batch.count ||
        load_integer(batch.indices, position - 1) + 1 != load_integer(batch.indices, position)) {
        return false;
    }
    const Row before = find_row(batch, position - 1, false), row = find_row(batch, position, false);
    return before.kind == Row::kData && row.kind == Row::kData &&
           row.start == before.start + batch.row_bytes &&
           !((before.start ^ (row.start + batch.row_bytes - 1)) >> params.run_shift);
}

// The rows of the run that starts at each lane's `position`, or 0 if one started before it.
NVM_FN u32 measure_run(const nvm_sort_params& params, u64 position) {
    // The warp's last run may go on past its positions, to the end of its window at most.
    u32 starts = 0, further = 0;
    NVM_NO_UNROLL
    for (u32 ahead = 0;; ahead += 32) {
        const u32 found = ~Group{~0u}.ballot(continues_run(params, position + ahead));
        if (ahead) {
            further += found ? lowest_one(found) : 32;
        } else {
            starts = found;
        }
        if (!starts || (ahead && found)) break;
    }
    if (!(starts >> lane() & 1)) return 0;
    const u32 later = starts >> lane() >> 1;
    return later ? lowest_one(later) + 1 : 32 - lane() + further;
}

NVM_FN void claim(const nvm_sort_params& params, u32 position) {
    const Row row = find_row(params.batch, position, true);
    if (row.kind == Row::kNone) return store32(params.refused, 1);
    const u64 at = enter_row(params, position, row.index);
    for (u32 owner = load32(at); owner <= position; owner = load32(at)) {
        compare_swap32(at, owner, position + 1);
    }
}

// `rows` is what `measure_run` has found.
NVM_FN void count(const nvm_sort_params& params, u32 position, u32 rows) {
    const nvm_gather_batch& batch = params.batch;
    const Row row = find_row(batch, position, true);
    u32 key = kNoRow, rank = position, leader = kAlone;
    if (rows && row.kind != Row::kNone && !item(params.refused, 0)) {
        key = kRepeat;
        if (rows == 1) rank = load32(enter_row(params, position, row.index)) - 1;
    }
    if (key == kRepeat && rank == position) {
        const bool has_data = row.kind == Row::kData;
        const u64 end = row.start + (has_data ? batch.row_bytes : 0);
        // The kernel of the pinned rows knows no runs.
        const bool is_pinned = rows == 1 && is_in_place(batch, row.start, end);
        key = (has_data ? row.index >> params.row_shift : 0) + (is_pinned ? 0 : params.buckets);
        if (params.blocks && has_data && !is_pinned)
            leader = join_group(params, position, row.start);
        rank = fetch_add32(leader == kAlone ? params.sizes + key * sizeof(u32)
                                            : params.members + leader * sizeof(u32),
                           1);
        if (batch.run_rows) item(batch.run_rows, position) = rows;
        if (rows > 1) fetch_add32(batch.run_rows + batch.count * sizeof(u32), rows - 1);
    }
    item(params.keys, position) = key;
    item(params.ranks, position) = rank;
    if (params.blocks) item(params.leaders, position) = leader;
}

NVM_FN void rank_group(const nvm_sort_params& params, u32 leader) {
    const u64 size = params.sizes + item(params.keys, leader) * sizeof(u32);
    item(params.members, leader) = fetch_add32(size, item(params.members, leader));
}

NVM_FN void scatter(const nvm_sort_params& params, u32 position) {
    u32 key = item(params.keys, position), rank = item(params.ranks, position);
    if (key >= kNoRow) return;
    if (const u32 leader = params.blocks ? item(params.leaders, position) : kAlone;
        leader != kAlone) {
        key = item(params.keys, leader);
        rank += item(params.members, leader);
    }
    const u32 start = item(params.segments, key / NVM_SORT_SEGMENT) + item(params.sizes, key);
    item(params.batch.order, start + rank) = position;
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
            if (!first && params.batch.run_rows) item(params.batch.run_rows, positions) = 0;
            if (!params.blocks) break;
            for (u64 i = first; i < 1u << params.owner_bits; i += step) item(params.blocks, i) = 0;
            for (u64 i = first; i < positions; i += step) item(params.members, i) = 0;
            break;
        case NVM_SORT_CLAIM:
            for (u64 i = first; i < positions; i += step) claim(params, i);
            break;
        case NVM_SORT_COUNT:
            for (u64 i = first; i - lane() < positions; i += step) {
                const u32 rows = params.batch.run_rows ? measure_run(params, i) : 1;
                if (i < positions) count(params, i, rows);
            }
            break;
        case NVM_SORT_RANK:
            for (u64 i = first; i < positions; i += step) {
                if (item(params.leaders, i) == i) rank_group(params, i);
            }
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
            for (u64 i = first; i < positions; i += step) scatter(params, i);
            break;
        default:
            for (u64 i = first; i - lane() < positions; i += step) repeat(params, i);
    }
}
