// SPDX-License-Identifier: BSD-2-Clause
// Copies rows that are pinned in the page cache. Neighbouring threads load neighbouring chunks,
// which the GPU merges into PCIe reads of up to 128 bytes.
#pragma once

#include "indices.cuh"

namespace nvm {
namespace detail {

// Copies chunk `number`, counted over all of a batch's rows in their order.
NVM_FN void copy_pinned_chunk(const nvm_gather_batch& batch, const nvm_row_chunks& chunks,
                              u64 number) {
    const u64 entry = number / chunks.per_row, part = number % chunks.per_row;
    const Row row = find_row(batch, batch.order ? item(batch.order, entry) : entry, !part);
    const u64 chunk = (row.start & -chunks.alignment) + part * sizeof(Chunk);
    const u64 begin = chunk < row.start ? row.start : chunk;
    const u64 end = min(row.start + batch.row_bytes, chunk + sizeof(Chunk));
    if (row.kind == Row::kNone || begin >= end) return;
    const Chunk data = row.kind == Row::kData ? load_chunk(batch.file + chunk) : Chunk{0, 0};
    store_part(row.place + chunk - row.start, data, begin - chunk, end - chunk);
}

}  // namespace detail
}  // namespace nvm
