// SPDX-License-Identifier: BSD-2-Clause
// Cuts a batch's rows or ranges into pieces, each for one command or one entry of a list.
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
NVM_FN Piece cut(const nvm_pieces& pieces, u64 start, u64 bytes, u64 place, u64 part) {
    const u64 first = (start & -pieces.alignment) + part * pieces.bytes;
    const u64 from = part ? first : start, end = min(start + bytes, first + pieces.bytes);
    if (from >= end) return {};
    return {place + (from - start), static_cast<u32>(end - from), from};
}

NVM_FN Piece piece_of_rows(const nvm_gather_batch& batch, const nvm_pieces& pieces, u64 number) {
    const u64 entry = pieces.per_row == 1 ? number : number / pieces.per_row;
    const u64 part = number - entry * pieces.per_row;
    const u64 position = batch.order ? item(batch.order, entry) : entry;
    const Row row = find_row(batch, position, !part);
    if (row.kind == Row::kNone) return {};
    const u64 rows = batch.run_rows ? item(batch.run_rows, position) : 1;
    Piece piece = cut(pieces, row.start, rows * batch.row_bytes, row.place, part);
    piece.is_padding = row.kind == Row::kZeros;
    return piece;
}

NVM_FN const nvm_range_sums& sums_before(const nvm_gather_batch& batch, u64 position) {
    return item<nvm_range_sums>(batch.range_sums, position / NVM_RANGE_SEGMENT);
}

// Finds piece `number` by a binary search over the ranges' first pieces.
NVM_FN Piece piece_of_ranges(const nvm_gather_batch& batch, const nvm_pieces& pieces, u64 number) {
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
    return cut(pieces, range.offset, range.bytes, place, number - first_piece(low));
}

NVM_FN Piece piece_at(const nvm_gather_batch& batch, const nvm_pieces& pieces, u64 number) {
    return batch.ranges ? piece_of_ranges(batch, pieces, number)
                        : piece_of_rows(batch, pieces, number);
}

NVM_FN const nvm_range_sums& range_totals(const nvm_gather_batch& batch) {
    return sums_before(batch, batch.count + NVM_RANGE_SEGMENT - 1);
}

// The numbers of all of a batch's pieces, or after a sort those of its second part.
struct PieceNumbers {
    u64 first;
    u64 count;
};

NVM_FN PieceNumbers piece_numbers(const nvm_gather_batch& batch, const nvm_pieces& pieces) {
    if (batch.ranges) return {0, range_totals(batch).pieces};
    const u64 first_entry = batch.order ? item(batch.split, 0) : 0;
    const u64 end_entry = batch.order ? item(batch.end, 0) : batch.count;
    return {first_entry * pieces.per_row, (end_entry - first_entry) * pieces.per_row};
}

}  // namespace detail
}  // namespace nvm
