// SPDX-License-Identifier: BSD-2-Clause
// Reading a file from its drive: a request becomes a command for each extent that it touches, and
// zeros for each hole.
//
// Its commands are not counted beforehand. Its completion starts at one, each command but the last
// adds one before it is submitted, and the last part of the request takes the first away.
#pragma once

#include "nvm/detail/command.cuh"
#include "nvm/detail/reap.cuh"

namespace nvm {
namespace detail {

// In place of an extent's LBA.
constexpr u64 kHole = ~0ull;
constexpr u64 kGone = ~0ull - 1;

// The next part of a request.
struct Run {
    u64 lba;
    u32 blocks;
};

// The host writes the table only between launches.
NVM_FN Run find_run(DriveView drive, const Transfer& rest) {
    const nvm_extent_table& table =
        reinterpret_cast<const nvm_drive_state*>(drive.failure())->table;
    const u32* const bounds =
        reinterpret_cast<const u32*>(table.index) + (rest.lba >> table.index_shift);
    const nvm_extent* const extents = reinterpret_cast<const nvm_extent*>(table.extents);
    u32 low = bounds[0];
    NVM_NO_UNROLL
    for (u32 high = bounds[1]; low < high;) {
        const u32 middle = (low + high + 1) / 2;
        if (extents[middle].first <= rest.lba) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    const nvm_extent extent = extents[low];
    const u64 lba = extent.lba >= kGone ? extent.lba : extent.lba + (rest.lba - extent.first);
    const u32 blocks = min<u64>(rest.blocks, extents[low + 1].first - rest.lba);
    const Transfer part = {rest.opcode, blocks, lba >= kGone ? 0 : lba, rest.offset, rest.buffer};
    return {lba, next_blocks(drive, part)};
}

// The group sets each lane's bytes to zero. All are multiples of 16.
NVM_FN void zero_each(Group group, u64 own_to, u32 own_bytes) {
    // What an owner has done with its buffer comes before the stores,
    group.sync();
    for (u32 owners = group.ballot(own_bytes); owners; owners &= owners - 1) {
        const u64 to = group.shfl(lowest_one(owners), own_to);
        const u32 bytes = group.shfl(lowest_one(owners), own_bytes);
        NVM_NO_UNROLL
        for (u32 at = group.rank() * sizeof(Chunk); at < bytes; at += group.size() * sizeof(Chunk))
            store_chunk(to + at, {0, 0});
    }
    // and they come before it reports them.
    group.sync();
}

// Finds the next run of each lane that has `more`, and deals with those that need no command.
// Returns the lanes that have one to submit.
template <class ScopedQueue>
NVM_FN u32 begin_runs(ScopedQueue queue, Group group, bool more, const Transfer& rest,
                      u64 completion, Run& run) {
    run = more && rest.opcode != kFlush ? find_run(queue.drive, rest) : Run{0, 0};
    const bool is_last = run.blocks == rest.blocks, has_no_block = run.lba >= kGone;
    if (more && !has_no_block && !is_last) add64(queue.state_of(completion), 1);
    if (group.ballot(has_no_block)) {
        zero_each(group, rest.buffer.data() + rest.offset,
                  run.lba == kHole ? run.blocks << queue.drive.block_shift() : 0);
        if (run.lba == kGone) {
            queue.report(NVM_BAD_RANGE, kNoCid, rest.opcode, rest.lba);
            set_status(queue.state_of(completion), NVM_BAD_RANGE);
        }
        if (has_no_block && is_last) {
            if (queue.is_timed(completion))
                store64(NVM_AT(no_hoist(completion), nvm_completion, finished), now_ns());
            // Releases the zeros to whoever waits for the request.
            queue.fence();
            add64(queue.state_of(completion), ~0ull);
        }
    }
    return group.ballot(more && !has_no_block);
}

}  // namespace detail
}  // namespace nvm
