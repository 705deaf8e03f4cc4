// SPDX-License-Identifier: BSD-2-Clause
// Reading past a full cache, where an array's bytes are pinned in the page cache.
//
// There a fill is a copy of a whole line, and evicts another. That pays only if bytes are read
// twice. So a set keeps ghost entries, which count what has been read in place of a few lines, and
// a line is filled once that adds up to more than it has. The counts are only a guide.
#pragma once

#include "nvm/detail/cache.cuh"

namespace nvm {
namespace detail {

// The address in the page cache of `bytes` at `position`, or 0.
NVM_FN u64 find_in_place(Cache cache, u64 position, u32 bytes) {
    const DriveView drive = cache.array.drive();
    const u64 start = (cache.array.base_block() << drive.block_shift()) + position;
    return find_in_place(drive, start, start + bytes);
}

// The whole warp adds a read to its line's ghost, in the set that starts with slot `first`. Returns
// whether the line has earned a slot.
NVM_FN bool is_read_again(Cache cache, u32 first, u64 position, u32 bytes) {
    const Group warp = {~0u};
    const u32 hash = cache.line_of(position) * 0x9e3779b97f4a7c15 >> 48;
    const u32 dwords = (bytes + 3) / 4;
    const u64 own = NVM_AT(cache.set(first), nvm_array_set, ghosts[lane() % NVM_ARRAY_GHOSTS]);
    const u32 ghost = load32(own), matches = warp.ballot(ghost >> 16 == hash);
    // With a fixed choice of ghost, two lines that are read in turn could keep each other out.
    const u32 chosen =
        matches ? lowest_one(matches) : warp.shfl(0, u32(now_ns() / 32)) % NVM_ARRAY_GHOSTS;
    const u32 sum = dwords + (matches ? warp.shfl(chosen, ghost) & 0xffff : 0);
    const bool is_earned = sum * 4 > cache.line_bytes();
    if (lane() == chosen) compare_swap32(own, ghost, is_earned ? 0 : hash << 16 | sum);
    return is_earned;
}

// Where the whole warp should read `bytes` at `position`, which are not cached, or 0 to fill their
// line. Each lane has one `tag` of their set, which starts with slot `first`.
NVM_FN u64 bypass(Cache cache, u32 first, u64 tag, u64 position, u32 bytes) {
    const Group warp = {~0u};
    if (!reads_in_place(cache.array.drive()) || warp.ballot(is_empty(tag))) return 0;
    const u64 from = warp.shfl(0, warp.is_leader() ? find_in_place(cache, position, bytes) : 0);
    return from && !is_read_again(cache, first, position, bytes) ? from : 0;
}

}  // namespace detail
}  // namespace nvm
