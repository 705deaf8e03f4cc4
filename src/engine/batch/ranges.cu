// SPDX-License-Identifier: BSD-2-Clause
// Checks a batch of byte ranges, and finds each one's place and first piece, by prefix sums.
//  1. A warp copies each segment of ranges, with its sums from the segment's start.
//  2. One warp adds the segments up. If any range was refused, the batch then has no pieces.
// A batch of one segment takes both steps in one launch.
#include "indices.cuh"

namespace {

using namespace nvm::detail;

// Returns the sum of `own` over earlier lanes and calls, which `total` carries.
NVM_FN u64 sum_before(u64 own, u64& total) {
    const u64 sum = total + sum_up_to_lane(own);
    total = Group{~0u}.shfl(31, sum);
    return sum - own;
}

NVM_FN bool fits(u64 start, u64 bytes, u64 size) { return start <= size && bytes <= size - start; }

NVM_FN void sum_segment(const nvm_ranges_params& params, u64 segment) {
    const nvm_gather_batch& batch = params.batch;
    const u64 end = min(batch.count, (segment + 1) * NVM_RANGE_SEGMENT);
    nvm_range_sums sums = {};
    for (u64 at = segment * NVM_RANGE_SEGMENT + lane(); at - lane() < end; at += 32) {
        nvm_range range = {};
        if (at < end) {
            range = {load_integer(batch.indices, at), load_integer(params.lengths, at),
                     load_integer(params.places, at), 0};
        }
        const bool is_refused =
            range.bytes && !(fits(range.offset, range.bytes, params.drive_bytes) &&
                             fits(range.place, range.bytes, params.capacity));
        if (is_refused) report_index(batch, at, range.offset, range.bytes, range.place);
        if (is_refused) range.bytes = 0;
        const u64 span = range.bytes ? range.offset % params.pieces.alignment + range.bytes : 0;
        range.first_piece =
            sum_before((span + params.pieces.bytes - 1) / params.pieces.bytes, sums.pieces);
        const u64 packed_place = sum_before(range.bytes, sums.bytes);
        if (!params.places.address) range.place = packed_place;
        sums.refusals |= Group{~0u}.ballot(is_refused) != 0;
        if (at < end) item<nvm_range>(batch.ranges, at) = range;
    }
    if (!params.places.address) sums.place = sums.bytes;
    if (!lane()) item<nvm_range_sums>(batch.range_sums, segment) = sums;
}

NVM_FN void sum_segments(const nvm_ranges_params& params, u64 segments) {
    const nvm_gather_batch& batch = params.batch;
    nvm_range_sums total = {};
    for (u64 at = lane(); at - lane() < segments; at += 32) {
        nvm_range_sums sums =
            at < segments ? item<nvm_range_sums>(batch.range_sums, at) : nvm_range_sums{};
        const u64 bytes = sums.place;
        sums.place = sum_before(bytes, total.place);
        sums.pieces = sum_before(sums.pieces, total.pieces);
        sums.bytes = sum_before(sums.bytes, total.bytes);
        total.refusals |= Group{~0u}.ballot(sums.refusals) != 0;
        if (at < segments) item<nvm_range_sums>(batch.range_sums, at) = sums;
        // One segment may be the first to pass the end of the array. Its lane finds the range.
        if (sums.place > params.capacity || fits(sums.place, bytes, params.capacity)) continue;
        for (u64 position = at * NVM_RANGE_SEGMENT;; ++position) {
            const nvm_range range = item<nvm_range>(batch.ranges, position);
            if (fits(sums.place + range.place, range.bytes, params.capacity)) continue;
            report_index(batch, position, range.offset, range.bytes, sums.place + range.place);
            break;
        }
    }
    if (total.refusals || total.place > params.capacity) total.pieces = 0;
    if (!lane()) item<nvm_range_sums>(batch.range_sums, segments) = total;
}

}  // namespace

NVM_KERNEL(nvm_plan_ranges, nvm_ranges_params, params) {
    if (thread_index() >= params.threads) return;
    const u64 segments = (params.batch.count + NVM_RANGE_SEGMENT - 1) / NVM_RANGE_SEGMENT;
    if (!params.sums_segments) {
        for (u64 at = thread_index() / 32; at < segments; at += params.threads / 32)
            sum_segment(params, at);
        if (segments > 1) return;
        // The second step reads what other lanes have stored.
        Group{~0u}.sync();
    }
    if (thread_index() < 32) sum_segments(params, segments);
}
