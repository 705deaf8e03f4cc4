// SPDX-License-Identifier: BSD-2-Clause
// Copies the rows that a table's cache has, a chunk to a thread: step 2 of row_cache.cu. As a
// kernel of its own it needs few registers, so that enough loads are in flight to fill the memory
// bus.
//
// The end of step 1 has acquired the rows, and the end of this puts its loads before step 3's.
#include "indices.cuh"
#include "nvm/detail/sets.cuh"

NVM_KERNEL(nvm_row_copy, nvm_row_cache_params, params) {
    using namespace nvm::detail;
    const nvm_gather_batch& batch = params.batch;
    if (thread_index() >= params.threads) return;
    const u64 chunks = params.slot_bytes / sizeof(Chunk);
    const u32 more_positions = params.threads / chunks, more_chunks = params.threads % chunks;
    u64 chunk = thread_index() % chunks;
    for (u32 position = thread_index() / chunks; position < batch.count;) {
        const nvm_row_probe found = item<nvm_row_probe>(params.probes, position);
        const u64 at = chunk * sizeof(Chunk);
        if (found.tag & kValid) {
            Chunk data;
            load_data_racy(params.slots + found.slot * params.slot_bytes + at, data);
            store_part(batch.memory + position * batch.stride + at, data, 0,
                       min<u64>(batch.row_bytes - at, sizeof(Chunk)));
        }
        position += more_positions, chunk += more_chunks;
        if (chunk >= chunks) chunk -= chunks, ++position;
    }
}
