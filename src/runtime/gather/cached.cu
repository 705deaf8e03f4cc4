// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows through an array's cache. Each lane takes the part of a row that lies in one line.
#include "indices.cuh"
#include "nvm/array.cuh"

NVM_KERNEL(nvm_gather_cached, nvm_gather_cached_params, params) {
    using namespace nvm::detail;
    const nvm_gather_params& gather = params.gather;
    const nvm_gather_batch& batch = gather.batch;
    const Cache cache = {params.array};
    const Group warp = {~0u};
    if (thread_index() / 32 >= gather.warps) return;
    if (!thread_index() && !gather.first_piece) {
        add64(NVM_AT(batch.counts, nvm_gather_counts, gpu_cache), batch.count * batch.row_bytes);
    }
    for (u64 piece = gather.first_piece + thread_index(); warp.ballot(piece < gather.end_piece);
         piece += gather.warps * 32) {
        const u64 position = piece / gather.row_pieces;
        const u64 part = piece % gather.row_pieces;
        const Row row = piece < gather.end_piece ? find_row(batch, position, !part) : Row{};
        const u64 start =
            row.kind == Row::kData ? params.array.start + row.start - batch.offset : 0;
        const u64 line_start = (cache.line_of(start) + part) << params.array.line_shift;
        const u64 from = part ? line_start : start;
        const u64 end = min(start + batch.row_bytes, line_start + cache.line_bytes());
        const u64 to = row.place + (from - start), bytes = from < end ? end - from : 0;
        if (batch.has_padding) copy_exactly(warp, to, 0, row.kind == Row::kZeros ? bytes : 0);
        // A failed read ends the warp's share of the work.
        if (warp.ballot(
                copy_span<false, 1>(cache, warp, from, row.kind == Row::kData ? bytes : 0, to))) {
            return report_command(batch, false, 0, 0);
        }
    }
}
