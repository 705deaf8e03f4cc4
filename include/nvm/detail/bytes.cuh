// SPDX-License-Identifier: BSD-2-Clause
// Reading a drive's bytes with no buffer of the caller's: in place if they are pinned in the page
// cache, and otherwise through a slot of the library's.
#pragma once

#include "nvm/detail/copy.cuh"
#include "nvm/detail/wait.cuh"

namespace nvm {
namespace detail {

// The host writes its fields only between launches, except for those of the unpinned range.
NVM_FN const nvm_byte_access& byte_access(DriveView drive) {
    return reinterpret_cast<const nvm_drive_state*>(drive.failure())->access;
}

// Whether a zone map has all bytes from `start` to `end`, which is past `start`. The host pins a
// zone before it marks it, and unpins it only after this kernel, so the answer holds.
NVM_FN bool is_pinned(u64 zones, u64 start, u64 end) {
    for (u64 zone = start >> NVM_ZONE_SHIFT; zone <= (end - 1) >> NVM_ZONE_SHIFT; ++zone) {
        unsigned char mark;
        load_data_racy(zones + zone, mark);
        if (!mark) return false;
    }
    return true;
}

NVM_FN bool reads_in_place(DriveView drive) {
    return !(kCompiledOut & NVM_FLAG_STAGED) && drive.flags() & NVM_FLAG_IN_PLACE;
}

// The address of those bytes in the page cache. If they have none it returns 0, and notes them for
// the host to pin.
NVM_FN u64 find_in_place(DriveView drive, u64 start, u64 end) {
    if (!reads_in_place(drive)) return 0;
    const nvm_byte_access& access = byte_access(drive);
    if (is_pinned(access.zones, start, end)) return access.file + start;
    // The loads spare nearly every thread its atomics.
    const u64 state = drive.failure();
    const u64 lowest = NVM_AT(state, nvm_drive_state, not_unpinned_start);
    const u64 highest = NVM_AT(state, nvm_drive_state, unpinned_end);
    if (load64(lowest) < ~start) raise64(lowest, ~start);
    if (load64(highest) < end) raise64(highest, end);
    return 0;
}

// Each turn, every lane gets one piece of its range to where the group can copy it from. A lane
// that holds a slot waits only for the drive, so a lane that finds none free gets one in the end.
// `source` is a drive or a BlockQueue.
template <class Source>
NVM_FN u32 read_bytes(const Source& source, u64 to, u64 bytes, u64 offset) {
    const DriveView drive = own_queue(source).drive;
    constexpr u64 kLargestCopy = 64 << 10;
    const Group group = Group::labeled_partition(Site::kBytes, drive.failure());
    const nvm_byte_access& access = byte_access(drive);
    const bool fits = offset <= access.bytes && bytes <= access.bytes - offset;
    // Only a thread itself can store to its local memory.
    const bool is_for_all = is_global(reinterpret_cast<const void*>(to));
    const u32 shift = drive.block_shift();
    u32 status = NVM_OK, slot = warp_index() * 32 + lane();
    // A range that does not fit becomes a read of no blocks, whose refusal reaches the host.
    if (!fits) bytes = 1;
    while (group.ballot(bytes)) {
        u32 length = min(bytes, kLargestCopy - offset % kLargestCopy);
        u64 from = length && fits ? find_in_place(drive, offset, offset + length) : 0;
        const u64 lock = access.locks + (slot & access.slot_mask) * sizeof(u32);
        const bool needs_slot = length && !from;
        const bool has_slot = needs_slot && !compare_swap32(lock, 0, 1);
        if (has_slot) {
            // Acquires the end of the last holder's copy.
            fence_acquire();
            const u32 skip = offset & ((1u << shift) - 1);
            const u64 place = u64{slot & access.slot_mask} * access.slot_bytes;
            length = min(length, access.slot_bytes - skip);
            const u32 blocks = fits ? ((skip + length - 1) >> shift) + 1 : 0;
            status = run_blocking(own_queue(source),
                                  {kRead, blocks, offset >> shift, place, access.slots});
            from = access.slots.data + place + skip;
            if (status) bytes = length = 0;
        } else if (needs_slot) {
            length = 0;
            // The slot was taken, so the next turn tries that of another warp.
            slot += 32 * 37;
        }
        // What a lane has read must be visible to those that copy for it,
        group.sync();
        copy_exactly(group, to, from, is_for_all ? length : 0);
        NVM_NO_UNROLL
        for (u32 at = 0; at < (is_for_all ? 0 : length); ++at) {
            unsigned char byte;
            load_data(from + at, byte);
            *reinterpret_cast<unsigned char*>(to + at) = byte;
        }
        // and they must be done with its slot, and their stores visible to it, before it goes on.
        group.sync();
        if (has_slot) {
            // Releases the slot, after the group's loads from it.
            fence();
            store32(lock, 0);
        }
        to += length, offset += length, bytes -= length;
        if (!group.ballot(length)) sleep_ns(256);
    }
    return status;
}

}  // namespace detail
}  // namespace nvm
