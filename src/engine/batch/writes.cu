// SPDX-License-Identifier: BSD-2-Clause
// Writes rows or ranges of any size and alignment from a caller's memory, by NVMe commands.
//
// A piece lies in one aligned window of the drive, and a slot is as large as a window. Lanes whose
// pieces follow each other there make a run. Its first lane:
//  1. Takes the window's lock, or tries again in the warp's next turn.
//  2. Reads the blocks that the run covers only in part, and lets the warp copy the pieces in.
//  3. Writes the run's blocks, and releases the lock.
// So pieces that share a block are never lost. A lane that holds a lock waits only for the drive.
#include "slots.cuh"

namespace {

using namespace nvm::detail;

constexpr u64 kWindow = 1 << NVM_WINDOW_SHIFT;

// Moves blocks between the drive and their own places in the slot that starts at byte `slot`.
NVM_FN bool transfer(const nvm_gather_params& params, bool writes, u64 slot, u64 first,
                     u32 blocks) {
    const u64 place = slot + (first << params.drive.block_shift) % kWindow;
    const nvm::Status status(run_blocking(
        own_queue(params.drive), {writes ? kWrite : kRead, blocks, first, place, params.slots}));
    if (!status.ok()) report_command(params.batch, writes, first, status.nvme());
    return status.ok();
}

// Returns whether all of the warp's commands worked.
NVM_FN bool write_pieces(const nvm_gather_params& params, u64 own_slot, Piece piece) {
    const Group warp = {~0u};
    bool is_due = piece.bytes && !piece.is_padding, failed = false;
    const u32 writers = warp.ballot(is_due), below = writers & lanes_below();
    const u64 end = piece.start + piece.bytes;
    const u64 end_before = warp.shfl(below ? highest_one(below) : 0, end);
    const bool joins = is_due && below && end_before == piece.start && piece.start % kWindow;
    const u32 leaders = writers & ~warp.ballot(joins), later = leaders & -(2 * lane_bit());
    const u32 leader = is_due ? highest_one(leaders & (2 * lane_bit() - 1)) : lane();
    // The writers before the next leader.
    const u32 members = writers & ((later & -later) - 1);
    const u64 run_end = warp.shfl(members ? highest_one(members) : 0, end);
    const u64 slot = (own_slot - (lane() - leader)) * kWindow;
    const u64 lock = params.locks + piece.start / kWindow % NVM_WINDOW_LOCKS * sizeof(u32);

    const u32 shift = params.drive.block_shift, within = (1u << shift) - 1;
    const u64 first = piece.start >> shift, last = (run_end - 1) >> shift;
    const bool has_head = piece.start & within;
    const bool has_tail = run_end & within && !(has_head && first == last);
    while (warp.ballot(is_due)) {
        const bool has_lock = is_due && !joins && !compare_swap32(lock, 0, 1);
        // Acquires the end of the last holder's write.
        if (has_lock) fence_acquire();
        bool is_sound = has_lock;
        // The queue's code is long, so the head's read, the tail's and the write share one copy.
        NVM_NO_UNROLL
        for (u32 step = 0; step < 3; ++step) {
            const bool writes = step == 2;
            if (writes) {
                const bool copies = warp.ballot(is_sound) >> leader & 1;
                // What a leader has read must be in its slot before the pieces are,
                warp.sync();
                copy_exactly(warp, params.slots.data + slot + piece.start % kWindow, piece.place,
                             copies ? piece.bytes : 0);
                // and they must be visible to it before it writes.
                warp.sync();
            }
            if (is_sound && (writes || (step ? has_tail : has_head))) {
                is_sound = transfer(params, writes, slot, step == 1 ? last : first,
                                    writes ? last + 1 - first : 1);
            }
        }
        if (has_lock) {
            // Releases the window, after the write's completion.
            fence();
            store32(lock, 0);
        }
        failed |= has_lock && !is_sound;
        const u32 holders = warp.ballot(has_lock);
        if (holders >> leader & 1) is_due = false;
        if (!holders) sleep_ns(1024);
    }
    return !warp.ballot(failed);
}

}  // namespace

NVM_KERNEL(nvm_scatter_commands, nvm_gather_params, params) {
    if (thread_index() / 32 >= params.warps) return;
    for_each_piece(params,
                   [&](u64 slot, Piece piece) { return write_pieces(params, slot, piece); });
}
