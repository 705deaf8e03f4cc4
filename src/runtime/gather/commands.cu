// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows of any size and alignment by NVMe commands, into a caller's memory, which the drive
// never sees. Each lane reads the blocks under a piece of a row into its slot, and the warp copies
// the wanted bytes on. A piece that is pinned in the page cache is copied from there.
//
// It takes all of a batch, or after a sort its second part.
#include "indices.cuh"

namespace {

using namespace nvm::detail;

struct Piece {
    u64 to = 0;
    u32 bytes = 0;
    u64 start = 0;  // on the drive
    u64 from = 0;   // in memory, once the bytes are there; 0 for zeros
    bool needs_read = false;
};

NVM_FN Piece find_piece(const nvm_gather_params& params, u64 first_entry, u64 number) {
    const nvm_gather_batch& batch = params.batch;
    const u64 entry = first_entry + number / params.row_pieces, part = number % params.row_pieces;
    const Row row = find_row(batch, batch.order ? item(batch.order, entry) : entry, !part);
    const u32 shift = params.drive.block_shift;
    const u64 first = (row.start >> shift << shift) + part * params.slot_bytes;
    const u64 start = part ? first : row.start;
    const u64 end = min(row.start + batch.row_bytes, first + params.slot_bytes);
    if (row.kind == Row::kNone || start >= end) return {};
    Piece piece = {row.to + (start - row.start), static_cast<u32>(end - start), start};
    if (row.kind == Row::kZeros) return piece;
    piece.needs_read = !is_in_place(batch, start, end);
    piece.from = piece.needs_read ? 0 : batch.file + start;
    return piece;
}

// Reads the warp's pieces that need it, and returns whether that worked. After a sort, lanes whose
// blocks touch or overlap make a run, for which the first lane reads into all their slots.
NVM_FN bool read_pieces(const nvm_gather_params& params, u64 slot, Piece& piece) {
    const Group warp = {~0u};
    const u32 readers = warp.ballot(piece.needs_read), shift = params.drive.block_shift;
    if (!readers) return true;
    const u64 first = piece.start >> shift, end = ((piece.start + piece.bytes - 1) >> shift) + 1;
    const u64 first_before = warp.shfl((lane() - 1) % 32, first);
    const u64 end_before = warp.shfl((lane() - 1) % 32, end);
    // A lane submits a long read one command at a time, so a run is about one command.
    const bool joins = params.batch.order && (readers & readers << 1) >> lane() & 1 &&
                       first_before <= first && first <= end_before && end_before <= end &&
                       !((first ^ first_before) >> params.drive.command_shift);
    const u32 leaders = ~warp.ballot(joins), later = leaders >> lane() >> 1;
    const u32 leader = highest_one(leaders & (2 * lane_bit() - 1));
    const u64 run_first = warp.shfl(leader, first);
    const u64 run_end = warp.shfl(later ? lane() + lowest_one(later) : 31, end);
    const u64 run_slot = (slot - (lane() - leader)) * params.slot_bytes;
    bool failed = false;
    if (piece.needs_read && !joins) {
        const nvm::Status status =
            nvm::read(params.drive, first, run_end - first, params.slots, run_slot);
        failed = !status.ok();
        if (failed) report_read(params.batch, first, status.nvme());
    }
    const u32 failures = warp.ballot(failed);
    if (piece.needs_read)
        piece.from = params.slots.data + run_slot + piece.start - (run_first << shift);
    if (failures >> leader & 1) piece.bytes = 0;
    return !failures;
}

// Adds the lanes' bytes to one of the table's counts.
NVM_FN void add_count(u64 count, u64 bytes) {
    const Group warp = {~0u};
    if (!warp.ballot(bytes)) return;
    for (u32 distance = 1; distance < 32; distance *= 2)
        bytes += warp.shfl(lane() ^ distance, bytes);
    if (warp.is_leader()) add64(count, bytes);
}

}  // namespace

NVM_KERNEL(nvm_gather_commands, nvm_gather_params, params) {
    const nvm_gather_batch& batch = params.batch;
    const Group warp = {~0u};
    const u64 first_slot = thread_index() / 32 * params.warp_pieces;
    if (thread_index() / 32 >= params.warps) return;
    const u64 first_entry = batch.order ? item(batch.split, 0) : 0;
    const u64 entries = batch.order ? item(batch.end, 0) - first_entry : batch.count;
    const u64 end_piece = min(params.end_piece, entries * params.row_pieces);
    const u64 taken = NVM_AT(params.progress, nvm_gather_progress, pieces);
    u64 in_place = 0, read = 0;
    // Warps take pieces as they get free, so a slow queue gets fewer. A failed read ends its warp's
    // share of the work.
    for (bool goes_on = true; goes_on;) {
        u64 first = first_slot;
        if (params.progress && warp.is_leader()) first = fetch_add64(taken, params.warp_pieces);
        first = params.first_piece + warp.shfl_leader(first);
        if (first >= end_piece) break;
        Piece piece;
        if (lane() < params.warp_pieces && first + lane() < end_piece) {
            piece = find_piece(params, first_entry, first + lane());
        }
        goes_on = read_pieces(params, first_slot + lane(), piece) && params.progress;
        if (piece.needs_read) read += piece.bytes;
        if (piece.from && !piece.needs_read) in_place += piece.bytes;
        // What a lane has read must be visible to those that copy for it,
        warp.sync();
        copy_exactly(warp, piece.to, piece.from, piece.bytes);
        // and they must be done with its slot before its next read.
        warp.sync();
    }
    if (batch.counts) {
        add_count(NVM_AT(batch.counts, nvm_gather_counts, page_cache), in_place);
        add_count(NVM_AT(batch.counts, nvm_gather_counts, drive), read);
    }
    if (!params.progress || !warp.is_leader()) return;
    const u64 ended = NVM_AT(params.progress, nvm_gather_progress, warps);
    // Every warp's last take must come before its count,
    fence();
    if (fetch_add64(ended, 1) + 1 < params.warps) return;
    // and every count before the reset.
    fence();
    store64(taken, 0);
    store64(ended, 0);
}
