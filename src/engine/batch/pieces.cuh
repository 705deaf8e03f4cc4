// SPDX-License-Identifier: BSD-2-Clause
// Cuts a batch's rows or ranges into pieces of one command each, and shares them among warps.
#pragma once

#include "indices.cuh"

namespace nvm {
namespace detail {

struct Piece {
    u64 place = 0;  // in the caller's memory
    u32 bytes = 0;
    u64 start = 0;  // on the drive
    bool is_padding = false;
};

// Piece `part` of the `bytes` that start at byte `start` of the drive, and go to `place`.
NVM_FN Piece cut(const nvm_gather_params& params, u64 start, u64 bytes, u64 place, u64 part) {
    const u64 first = (start & -params.alignment) + part * params.slot_bytes;
    const u64 from = part ? first : start, end = min(start + bytes, first + params.slot_bytes);
    if (from >= end) return {};
    return {place + (from - start), static_cast<u32>(end - from), from};
}

NVM_FN Piece piece_of_rows(const nvm_gather_params& params, u64 first_entry, u64 number) {
    const nvm_gather_batch& batch = params.batch;
    const u64 entry = first_entry + number / params.row_pieces, part = number % params.row_pieces;
    const Row row = find_row(batch, batch.order ? item(batch.order, entry) : entry, !part);
    if (row.kind == Row::kNone) return {};
    Piece piece = cut(params, row.start, batch.row_bytes, row.place, part);
    piece.is_padding = row.kind == Row::kZeros;
    return piece;
}

NVM_FN const nvm_range_sums& sums_before(const nvm_gather_batch& batch, u64 position) {
    return item<nvm_range_sums>(batch.range_sums, position / NVM_RANGE_SEGMENT);
}

// Finds piece `number` by a binary search over the ranges' first pieces.
NVM_FN Piece piece_of_ranges(const nvm_gather_params& params, u64 number) {
    const nvm_gather_batch& batch = params.batch;
    const auto first_piece = [&](u64 position) {
        return sums_before(batch, position).pieces +
               item<nvm_range>(batch.ranges, position).first_piece;
    };
    u64 low = 0;
    for (u64 high = batch.count - 1; low < high;) {
        const u64 middle = high - (high - low) / 2;
        if (first_piece(middle) <= number) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    const nvm_range& range = item<nvm_range>(batch.ranges, low);
    const u64 place = batch.memory + sums_before(batch, low).place + range.place;
    return cut(params, range.offset, range.bytes, place, number - first_piece(low));
}

// Has the warp call `move(slot, piece)`, each lane with a piece or an empty one, until there are
// none left or it returns false. It takes all of a batch, or after a sort its second part.
template <class Move>
NVM_FN void for_each_piece(const nvm_gather_params& params, Move move) {
    const nvm_gather_batch& batch = params.batch;
    const Group warp = {~0u};
    const u64 first_slot = thread_index() / 32 * params.warp_pieces;
    const u64 first_entry = batch.order ? item(batch.split, 0) : 0;
    const u64 entries = batch.order ? item(batch.end, 0) - first_entry : batch.count;
    const u64 pieces = batch.ranges ? sums_before(batch, batch.count + NVM_RANGE_SEGMENT - 1).pieces
                                    : entries * params.row_pieces;
    const u64 end_piece = min(params.end_piece, pieces);
    const u64 taken = NVM_AT(params.progress, nvm_gather_progress, pieces);
    // Warps take pieces as they get free, so a slow queue gets fewer.
    for (bool goes_on = true; goes_on;) {
        u64 first = first_slot;
        if (params.progress && warp.is_leader()) first = fetch_add64(taken, params.warp_pieces);
        first = params.first_piece + warp.shfl_leader(first);
        if (first >= end_piece) break;
        Piece piece;
        if (lane() < params.warp_pieces && first + lane() < end_piece) {
            piece = batch.ranges ? piece_of_ranges(params, first + lane())
                                 : piece_of_rows(params, first_entry, first + lane());
        }
        goes_on = move(first_slot + lane(), piece) && params.progress;
    }
    if (!params.progress || !warp.is_leader()) return;
    const u64 ended = NVM_AT(params.progress, nvm_gather_progress, warps);
    // Every warp's last take must come before its count,
    fence();
    if (fetch_add64(ended, 1) + 1 < params.warps) return;
    // and every count before the reset.
    fence();
    store64(taken, 0);
    store64(ended, 0);
}

}  // namespace detail
}  // namespace nvm
