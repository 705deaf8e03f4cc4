// SPDX-License-Identifier: BSD-2-Clause
// Sweeps an array's cache for the host, which learns of failures from the queues.
#include "nvm/array.cuh"
#include "sweep.h"

namespace {

using namespace nvm::detail;

NVM_FN nvm_dirty_line& dirty_line(const nvm_sweep_params& params, u32 index) {
    return reinterpret_cast<nvm_dirty_line*>(params.dirty + sizeof(nvm_dirty_list))[index];
}

// The array's own bytes in `slot`. Its first and last lines may have others too.
NVM_FN nvm_dirty_line describe_line(const nvm_array& array, u32 slot, u64 tag) {
    const u64 line_start = tag >> kLineShift << array.line_shift;
    const u64 start = line_start < array.start ? array.start : line_start;
    const u64 end = min(line_start + (u64{1} << array.line_shift), array.start + array.bytes);
    return {(array.base_block << array.drive.block_shift) + start, end - start,
            (u64{slot} << array.line_shift) + (start - line_start)};
}

// Each warp takes the next 32 slots and lists their dirty lines, until there are enough of those.
// No other kernel is using the array.
NVM_FN void list_dirty_lines(const nvm_sweep_params& params) {
    const Cache cache = {params.array};
    const Group warp = {~0u};
    const u64 count = NVM_AT(params.dirty, nvm_dirty_list, count);
    const u64 next_slot = NVM_AT(params.dirty, nvm_dirty_list, next_slot);
    for (;;) {
        const bool takes = !lane() && load32(count) < params.enough_lines;
        const u32 first = warp.shfl(0, takes ? fetch_add32(next_slot, 32) : params.end_slot);
        if (first >= params.end_slot) return;
        const u32 slot = first + lane();
        const bool is_dirty = slot < params.end_slot && load32(cache.state(slot)) & NVM_LINE_DIRTY;
        const u32 dirty = warp.ballot(is_dirty);
        if (!dirty) continue;
        const u32 listed = warp.shfl(0, lane() ? 0 : fetch_add32(count, count_ones(dirty)));
        if (is_dirty) {
            dirty_line(params, listed + rank_in(dirty)) =
                describe_line(params.array, slot, load64(cache.tag(slot)));
        }
    }
}

// No other kernel has used the array since its lines were listed.
NVM_FN void mark_listed_lines_clean(const nvm_sweep_params& params) {
    const Cache cache = {params.array};
    const u32 count = load32(NVM_AT(params.dirty, nvm_dirty_list, count));
    for (u32 index = thread_index(); index < count; index += params.threads) {
        const u64 state = cache.state(dirty_line(params, index).place >> params.array.line_shift);
        store32(state, load32(state) & ~(NVM_LINE_DIRTY | NVM_LINE_WRITE_FAILED));
    }
    if (!thread_index()) add64(NVM_AT(cache.counter_shard(), nvm_array_counts, write_backs), count);
}

}  // namespace

NVM_KERNEL(nvm_cache_sweep, nvm_sweep_params, params) {
    if (thread_index() >= params.threads) return;
    if (params.op == NVM_SWEEP_LIST) return list_dirty_lines(params);
    if (params.op == NVM_SWEEP_MARK_CLEAN) return mark_listed_lines_clean(params);
    if (params.op == NVM_SWEEP_FLUSH) {
        if (!thread_index()) nvm::flush(params.array.drive);
        return;
    }
    const Cache cache = {params.array};
    const u32 first = params.first_slot + thread_index();
    sweep(cache, {~0u}, first, params.end_slot, params.threads, params.op == NVM_SWEEP_WRITE_BACK,
          params.order);
    if (params.op != NVM_SWEEP_DISCARD) return;
    // No other kernel is using the array, and this thread has drained these very slots.
    for (u32 slot = first; slot < params.end_slot; slot += params.threads) {
        if (load32(cache.state(slot))) continue;
        store64(cache.tag(slot), load64(cache.tag(slot)) & ~(kValid | kUsed));
    }
}
