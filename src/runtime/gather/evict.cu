// SPDX-License-Identifier: BSD-2-Clause
// Takes the lines under a scatter's rows out of their table's cache, once the drive has the new
// ones. A fill that starts later reads those, and one that is under way is waited for.
#include "indices.cuh"
#include "nvm/array.cuh"

namespace {

using namespace nvm::detail;

// Returns whether the cache is now without the line as it was.
NVM_FN bool try_evict(Cache cache, u64 line) {
    const SetSnapshot set(cache, line);
    if (!set.found) return true;
    if (compare_swap32(cache.state(set.slot), 0, NVM_LINE_LOCKED)) return false;
    // Acquires the tag, which another line may have taken since the snapshot.
    fence_acquire();
    // An empty tag that names another line sends a thread that pins it late back to its lookup.
    if (names(load64(cache.tag(set.slot)), line))
        exchange64(cache.tag(set.slot), ~line << kLineShift);
    // Releases the tag to the slot's next user.
    fence();
    fetch_add32(cache.state(set.slot), -u32{NVM_LINE_LOCKED});
    return true;
}

}  // namespace

NVM_KERNEL(nvm_scatter_evict, nvm_gather_cached_params, params) {
    const nvm_gather_params& gather = params.gather;
    const nvm_gather_batch& batch = gather.batch;
    const Cache cache = {params.array};
    if (thread_index() / 32 >= gather.warps) return;
    for (u64 piece = gather.first_piece + thread_index(); piece < gather.end_piece;
         piece += gather.warps * 32) {
        const Row row = find_row(batch, piece / gather.row_pieces, false);
        const u64 start = params.array.start + row.start - batch.offset;
        const u64 line = cache.line_of(start) + piece % gather.row_pieces;
        if (row.kind != Row::kData || line << params.array.line_shift >= start + batch.row_bytes)
            continue;
        while (!try_evict(cache, line)) sleep_ns(256);
    }
}
