// SPDX-License-Identifier: BSD-2-Clause
// Reads rows or ranges of any size and alignment by NVMe commands, into a caller's memory, which
// the drive never sees. Each lane reads the blocks under a piece into its slot, and the warp copies
// the wanted bytes on. A piece that is pinned in the page cache is copied from there.
#include "slots.cuh"

namespace {

using namespace nvm::detail;

// Reads the pieces of the lanes that `need` it, sets `from` to their bytes, and returns whether
// that worked. Neighbouring lanes whose blocks touch or overlap make a run, for which the first
// lane reads into all their slots.
NVM_FN bool read_pieces(const nvm_gather_params& params, u64 slot, bool need, Piece& piece,
                        u64& from) {
    const Group warp = {~0u};
    const u32 readers = warp.ballot(need), shift = params.drive.block_shift;
    if (!readers) return true;
    const u64 first = piece.start >> shift, end = ((piece.start + piece.bytes - 1) >> shift) + 1;
    const u64 first_before = warp.shfl((lane() - 1) % 32, first);
    const u64 end_before = warp.shfl((lane() - 1) % 32, end);
    // A lane submits a long read one command at a time, so a run is about one command.
    const bool joins = (readers & readers << 1) >> lane() & 1 && first_before <= first &&
                       first <= end_before &&
                       !((first ^ first_before) >> params.drive.command_shift);
    const u32 leaders = ~warp.ballot(joins), later = leaders >> lane() >> 1;
    const u32 leader = highest_one(leaders & (2 * lane_bit() - 1));
    const u64 run_first = warp.shfl(leader, first);
    // Any of a run's lanes may have its last block.
    const u32 followers = later ? lowest_one(later) : 31 - lane();
    u64 run_end = end;
    for (u32 distance = 1; warp.ballot(distance <= followers); distance *= 2) {
        const u64 other = warp.shfl((lane() + distance) % 32, run_end);
        if (distance <= followers && other > run_end) run_end = other;
    }
    const u64 run_slot = (slot - (lane() - leader)) * params.pieces.bytes;
    bool failed = false;
    if (need && !joins) {
        const nvm::Status status =
            nvm::read(params.drive, first, run_end - first, params.slots, run_slot);
        failed = !status.ok();
        if (failed) report_command(params.batch, false, first, status.nvme());
    }
    const u32 failures = warp.ballot(failed);
    if (need) from = params.slots.data + run_slot + piece.start - (run_first << shift);
    if (failures >> leader & 1) piece.bytes = 0;
    return !failures;
}

}  // namespace

NVM_KERNEL(nvm_gather_commands, nvm_gather_params, params) {
    const nvm_gather_batch& batch = params.batch;
    const Group warp = {~0u};
    if (thread_index() / 32 >= params.warps) return;
    u64 in_place = 0, read = 0;
    // A failed read ends its warp's share of the work.
    for_each_piece(params, [&](u64 slot, Piece piece) {
        const bool has_data = piece.bytes && !piece.is_padding;
        const bool is_pinned =
            has_data && is_in_place(batch, piece.start, piece.start + piece.bytes);
        u64 from = is_pinned ? batch.file + piece.start : 0;
        const bool goes_on = read_pieces(params, slot, has_data && !is_pinned, piece, from);
        if (is_pinned) in_place += piece.bytes;
        if (has_data && !is_pinned) read += piece.bytes;
        // What a lane has read must be visible to those that copy for it,
        warp.sync();
        copy_exactly(warp, piece.place, from, piece.bytes);
        // and they must be done with its slot before its next read.
        warp.sync();
        return goes_on;
    });
    if (batch.counts) {
        add_count(NVM_AT(batch.counts, nvm_gather_counts, page_cache), in_place);
        add_count(NVM_AT(batch.counts, nvm_gather_counts, drive), read);
    }
}
