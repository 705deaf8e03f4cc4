// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows that are pinned in the page cache, with no command. It takes all of a batch, or
// after a sort its first part.
#include "in_place.cuh"

NVM_KERNEL(nvm_gather_in_place, nvm_gather_in_place_params, params) {
    using namespace nvm::detail;
    const nvm_gather_batch& batch = params.batch;
    if (thread_index() >= params.threads) return;
    const u64 entries = batch.order ? item(batch.split, 0) : batch.count;
    if (!thread_index() && batch.counts) {
        add64(NVM_AT(batch.counts, nvm_gather_counts, page_cache), entries * batch.row_bytes);
    }
    for (u64 at = thread_index(); at < entries * params.chunks.per_row; at += params.threads)
        copy_pinned_chunk(batch, params.chunks, at);
}
