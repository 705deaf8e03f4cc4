// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows that are pinned in the page cache, with no command. It takes all of a batch, or
// after a sort its first part. Neighbouring threads load neighbouring chunks, which the GPU merges
// into PCIe reads of up to 128 bytes.
#include "indices.cuh"

NVM_KERNEL(nvm_gather_in_place, nvm_gather_in_place_params, params) {
    using namespace nvm::detail;
    const nvm_gather_batch& batch = params.batch;
    if (thread_index() >= params.threads) return;
    const u64 entries = batch.order ? item(batch.split, 0) : batch.count;
    if (!thread_index() && batch.counts) {
        add64(NVM_AT(batch.counts, nvm_gather_counts, page_cache), entries * batch.row_bytes);
    }
    for (u64 at = thread_index(); at < entries * params.row_chunks; at += params.threads) {
        const u64 entry = at / params.row_chunks, part = at % params.row_chunks;
        const Row row = find_row(batch, batch.order ? item(batch.order, entry) : entry, !part);
        const u64 chunk = (row.start & -params.alignment) + part * sizeof(Chunk);
        const u64 begin = chunk < row.start ? row.start : chunk;
        const u64 end = min(row.start + batch.row_bytes, chunk + sizeof(Chunk));
        if (row.kind == Row::kNone || begin >= end) continue;
        const Chunk data = row.kind == Row::kData ? load_chunk(batch.file + chunk) : Chunk{0, 0};
        store_part(row.place + chunk - row.start, data, begin - chunk, end - chunk);
    }
}
