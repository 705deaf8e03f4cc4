// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows through an array's cache. Each lane takes the part of a row that lies in one line.
#include "indices.cuh"
#include "nvm/array.cuh"

NVM_KERNEL(nvm_gather_cached, nvm_gather_cached_params, params) {
    using namespace nvm::detail;
    const nvm_gather_params& gather = params.gather;
    const Cache cache = {params.array};
    const Group warp = {~0u};
    if (thread_index() / 32 >= gather.warps) return;
    for (u64 piece = gather.first_piece + thread_index(); warp.ballot(piece < gather.end_piece);
         piece += gather.warps * 32) {
        const u64 position = piece / gather.row_pieces;
        const u64 part = piece % gather.row_pieces;
        u64 row = 0;
        const bool wanted = piece < gather.end_piece && find_row(gather, position, part, row);
        const u64 start = params.array.start + row * gather.row_bytes;
        const u64 line_start = (cache.line_of(start) + part) << params.array.line_shift;
        const u64 from = part ? line_start : start;
        const u64 end = min(start + gather.row_bytes, line_start + cache.line_bytes());
        const u64 to = gather.out + position * gather.out_stride + (from - start);
        // A failed read ends the warp's share of the work.
        const u64 bytes = wanted && from < end ? end - from : 0;
        if (warp.ballot(copy_span<false, 1>(cache, warp, from, bytes, to))) {
            return report_read(gather, 0, 0);
        }
    }
}
