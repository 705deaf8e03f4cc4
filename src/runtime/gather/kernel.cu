// SPDX-License-Identifier: BSD-2-Clause
// Gathers rows of any size and alignment into a caller's memory, which the drive never sees. Each
// lane reads the blocks under a piece of a row into its slot, and the warp copies the wanted bytes
// on.
#include "indices.cuh"

namespace {

using namespace nvm::detail;

constexpr u32 kLanes = 32;

// The 16 bytes at any address in a slot. It loads only the aligned chunks that hold them.
NVM_FN Chunk load_unaligned(u64 address) {
    const u32 skip = address % sizeof(Chunk);
    const Chunk first = load_chunk(address - skip);
    if (!skip) return first;
    const Chunk second = load_chunk(address - skip + sizeof(Chunk));
    const u64 low = skip < 8 ? first.low : first.high;
    const u64 middle = skip < 8 ? first.high : second.low;
    const u64 high = skip < 8 ? second.low : second.high;
    const u32 bits = skip % 8 * 8;
    if (!bits) return {low, middle};
    return {low >> bits | middle << (64 - bits), middle >> bits | high << (64 - bits)};
}

// The warp copies a range of any alignment, and stores to no byte outside it.
NVM_FN void copy_exactly(u64 to, u64 from, u32 bytes) {
    const u32 head = min<u64>(-to % sizeof(Chunk), bytes);
    const u32 tail = bytes - (bytes - head) % sizeof(Chunk);
    // Half of the lanes take the bytes before the first whole chunk, and half those after the last.
    const bool before = lane() < sizeof(Chunk);
    const u32 edge = before ? lane() : tail + lane() - sizeof(Chunk);
    if (edge < (before ? head : bytes)) {
        *reinterpret_cast<char*>(to + edge) = *reinterpret_cast<const volatile char*>(from + edge);
    }
    warp_copy<Chunk, 4>(
        head + lane() * sizeof(Chunk), tail, kLanes * sizeof(Chunk),
        [=](u32 at, u32 more, Chunk& chunk) { chunk = load_unaligned(from + at + more); },
        [=](u32 at, u32 more, Chunk chunk) { store_chunk(to + at + more, chunk); });
}

// The wanted part of a piece, in its slot.
struct Fetched {
    u64 to = 0;
    u64 from = 0;
    u32 bytes = 0;
    bool failed = false;
};

NVM_FN Fetched fetch(const nvm_gather_params& params, u64 piece) {
    if (piece >= params.end_piece) return {};
    const u64 position = piece / params.row_pieces;
    const u64 part = piece % params.row_pieces;
    u64 index;
    if (!find_row(params, position, part, index)) return {};
    const u32 shift = params.drive.block_shift;
    const u64 start = params.offset + index * params.row_bytes;
    const u64 end = start + params.row_bytes;
    const u64 first = (start >> shift << shift) + part * params.slot_bytes;
    if (first >= end || start == end) return {};
    const u32 skip = part ? 0 : start - first;
    const u32 reach = min<u64>(end - first, params.slot_bytes);
    const u64 to = params.out + position * params.out_stride + (first + skip - start);
    const u64 slot = thread_index() * params.slot_bytes;
    const u32 blocks = ((reach - 1) >> shift) + 1;
    const nvm::Status status = nvm::read(params.drive, first >> shift, blocks, params.slots, slot);
    if (!status.ok()) {
        report_read(params, first >> shift, status.nvme());
        return {0, 0, 0, true};
    }
    return {to, params.slots.data + slot + skip, reach - skip, false};
}

}  // namespace

NVM_KERNEL(nvm_gather_rows, nvm_gather_params, params) {
    if (thread_index() / kLanes >= params.warps) return;
    const Group warp = {~0u};
    const u64 taken = NVM_AT(params.progress, nvm_gather_progress, pieces);
    const u64 ended = NVM_AT(params.progress, nvm_gather_progress, warps);
    // Warps take pieces as they get free, so a slow queue gets fewer. A failed read ends its warp's
    // share of the work.
    for (bool failed = false; !failed;) {
        const u64 first = params.first_piece +
                          warp.shfl_leader(warp.is_leader() ? fetch_add64(taken, kLanes) : u64{0});
        if (first >= params.end_piece) break;
        const Fetched mine = fetch(params, first + lane());
        // What a lane has read must be visible to those that copy for it,
        warp.sync();
        for (u32 owners = warp.ballot(mine.bytes); owners; owners &= owners - 1) {
            const u32 owner = lowest_one(owners);
            const u64 to = warp.shfl(owner, mine.to);
            const u64 from = warp.shfl(owner, mine.from);
            copy_exactly(to, from, warp.shfl(owner, mine.bytes));
        }
        // and they must be done with its slot before its next read.
        warp.sync();
        failed = warp.ballot(mine.failed);
    }
    if (!warp.is_leader()) return;
    // Every warp's last take must come before its count,
    fence();
    if (fetch_add64(ended, 1) + 1 < params.warps) return;
    // and every count before the reset.
    fence();
    store64(taken, 0);
    store64(ended, 0);
}
