// SPDX-License-Identifier: BSD-2-Clause
// From a request to submission queue entries (SQEs): the checks, the PRPs and the SQE itself.
#pragma once

#include "nvm/detail/stripe.cuh"

namespace nvm {
namespace detail {

// A request, or what is left of one. A flush has no blocks, and its buffer is never looked at.
struct Transfer {
    u32 opcode;
    u32 blocks;
    u64 lba;
    u64 offset;
    BufferView buffer;

    // What is left after `done` blocks. For a stripe's flush, `done` counts members instead.
    NVM_FN Transfer after(DriveView drive, u32 done) const {
        done = no_hoist(is_striped(drive) && opcode == kFlush ? 0 : done);
        return {opcode, blocks - done, lba + done, offset + (u64{done} << drive.block_shift()),
                buffer};
    }
};

// Whether a buffer is a drive's, and that drive was made by a library with these headers.
NVM_FN bool owns(u32 drive_owner, u32 buffer_owner) {
    return drive_owner - buffer_owner == u32{NVM_LAYOUT} << NVM_LAYOUT_SHIFT;
}

// Why a command must not name these bytes of `buffer`, or NVM_OK.
NVM_FN u32 check_buffer(DriveView drive, BufferView buffer, u64 offset, u64 bytes) {
    if (!owns(drive.owner(), buffer.owner())) return NVM_BAD_BUFFER;
    if (offset > buffer.bytes() || bytes > buffer.bytes() - offset) return NVM_BAD_BOUNDS;
    return offset % NVM_ALIGNMENT ? NVM_BAD_ALIGNMENT : NVM_OK;
}

// Why the drive must not see `transfer`, or NVM_OK. No sum here can overflow.
NVM_FN u32 check(DriveView drive, const Transfer& transfer) {
    if (drive.flags() & kCompiledOut) return NVM_WRONG_PATH;
    if (transfer.opcode == kFlush) return NVM_OK;
    if (transfer.opcode == kWrite && !(drive.flags() & NVM_FLAG_WRITABLE)) return NVM_READ_ONLY;
    if (!transfer.blocks || transfer.lba > drive.blocks() ||
        transfer.blocks > drive.blocks() - transfer.lba) {
        return NVM_BAD_RANGE;
    }
    return check_buffer(drive, transfer.buffer, transfer.offset,
                        u64{transfer.blocks} << drive.block_shift());
}

NVM_FN u32 count_commands(DriveView drive, u32 blocks) {
    return blocks ? ((blocks - 1) >> drive.command_shift()) + 1 : 1;
}

// No command crosses the end of a unit. A unit is a whole number of the largest commands,
// so only the first such end adds one.
NVM_FN u32 count_commands(DriveView drive, const Transfer& transfer) {
    if (!has_units(drive)) return count_commands(drive, transfer.blocks);
    if (transfer.opcode == kFlush) return drive.members();
    const u32 head = rest_of_unit(drive, transfer.lba);
    if (transfer.blocks <= head) return count_commands(drive, transfer.blocks);
    return count_commands(drive, head) + count_commands(drive, transfer.blocks - head);
}

// The blocks of the transfer's next command.
NVM_FN u32 next_blocks(DriveView drive, const Transfer& transfer) {
    u32 most = 1u << drive.command_shift();
    if (has_units(drive)) {
        const u32 rest = rest_of_unit(drive, transfer.lba);
        most = rest < most ? rest : most;
    }
    return transfer.blocks < most ? transfer.blocks : most;
}

NVM_FN u32 next_bytes(DriveView drive, const Transfer& transfer) {
    return next_blocks(drive, transfer) << drive.block_shift();
}

// A buffer's page table lists every member's bus addresses in turn. Returns where the queue's
// member's start, as an offset in bytes of buffer: a whole number of pages.
NVM_FN u64 view_of(Queue queue, u64 bytes, u32 page_shift) {
    if (!is_striped(queue.drive)) return 0;
    return queue.member() * (((bytes - 1) | ((u64{1} << page_shift) - 1)) + 1);
}

// A place in a buffer, by its page's entry in the table. What a command covers fits 32 bits from
// there.
struct Place {
    u64 entry;
    u32 page_shift;
    u32 within;

    NVM_FN Place(u64 pages, u32 shift, u64 offset)
        : entry(pages + (offset >> shift) * sizeof(u64)),
          page_shift(shift),
          within(static_cast<u32>(offset) & ((1u << shift) - 1)) {}

    // Neighbouring pages need not be neighbours on the bus, so every address comes from the table.
    NVM_FN u64 bus_address(u32 at) const {
        return load_word(entry + (at >> page_shift) * sizeof(u64)) +
               (at & ((1u << page_shift) - 1));
    }
};

// PRP2 for `bytes` at `place`, which reach into a second page. Beyond that it fills the CID's list,
// which always fits one page: commands are at most 2 MiB.
NVM_FN u64 second_prp(Queue queue, u32 cid, const Place& place, u32 bytes) {
    const u32 end = place.within + bytes;
    u32 at = (place.within | (NVM_PAGE_BYTES - 1)) + 1;
    if (end - at <= NVM_PAGE_BYTES) return place.bus_address(at);
    const BufferView lists = queue.drive.lists();
    u64 entry = lists.data() + queue.serial(cid) * queue.drive.list_bytes();
    NVM_NO_UNROLL
    for (; at < end; at += NVM_PAGE_BYTES, entry += sizeof(u64))
        store_word(entry, place.bus_address(at));
    const Place list(lists.pages(), lists.page_shift(),
                     view_of(queue, lists.bytes(), lists.page_shift()) +
                         queue.serial(cid) * queue.drive.list_bytes());
    return list.bus_address(list.within);
}

// A 64-byte SQE, written as four 16-byte stores. The fields that are not named are zero.
struct Sqe {
    u64 address;

    // Dwords 0 to 3.
    NVM_FN void set_header(u32 opcode, u32 cid, u32 nsid, u64 cdw2_3 = 0) const {
        store_chunk(address, {u64{nsid} << 32 | cid << 16 | opcode, cdw2_3});
    }

    // Dwords 4 to 7.
    NVM_FN void set_prp1(u64 prp1) const { store_chunk(address + 16, {0, prp1}); }

    // Dwords 8 to 11, with no PRP2. SLBA is the starting LBA.
    NVM_FN void set_slba(u64 slba) const { store_chunk(address + 32, {0, slba}); }

    // Dwords 8 and 9, after set_slba().
    NVM_FN void set_prp2(u64 prp2) const { store_word(address + 32, prp2); }

    // Dwords 12 to 15. In a read or write, CDW12 has NLB: the number of blocks, minus one.
    NVM_FN void set_cdw12_to_15(Chunk dwords) const { store_chunk(address + 48, dwords); }
};

// Leaves what the reaper must know of the command that has `cid`.
template <class ScopedQueue>
NVM_FN void write_record(ScopedQueue queue, u32 cid, u64 completion, u64 lba, u64 data, u32 opcode,
                         u32 bytes) {
    queue.set_requester(cid, completion, lba);
    if (queue.has(NVM_FLAG_STAGED)) store_word(NVM_AT(queue.record(cid), nvm_record, data), data);
    store_word(NVM_AT(queue.record(cid), nvm_record, bytes), u64{opcode} << 32 | bytes);
}

// The same for the next command of `rest`.
template <class ScopedQueue>
NVM_FN void write_record(ScopedQueue queue, u32 cid, u64 completion, const Transfer& rest) {
    write_record(queue, cid, completion, rest.lba, rest.buffer.data() + rest.offset, rest.opcode,
                 next_bytes(queue.drive, rest));
}

// Where the drive finds a command's data: in `buffer`, or on the staged path in the CID's bounce
// space.
NVM_FN Place place_of(Queue queue, u32 cid, BufferView buffer, u64 offset) {
    const BufferView bounce = queue.drive.bounce();
    const bool staged = queue.has(NVM_FLAG_STAGED);
    const u32 page_shift = staged ? bounce.page_shift() : buffer.page_shift();
    const u64 view = view_of(queue, staged ? bounce.bytes() : buffer.bytes(), page_shift);
    return Place(staged ? bounce.pages() : buffer.pages(), page_shift,
                 view + (staged ? queue.bounce_offset(cid) : offset));
}

// Writes the SQE of the next command of `rest`, but for its PRPs.
NVM_FN void write_fields(Queue queue, Sqe sqe, u32 cid, const Transfer& rest) {
    const u32 blocks = next_blocks(queue.drive, rest);
    sqe.set_header(rest.opcode, cid, queue.nsid());
    sqe.set_slba(is_striped(queue.drive) ? locate(queue.drive, rest.lba).lba : rest.lba);
    sqe.set_cdw12_to_15({blocks ? blocks - 1 : 0, 0});
}

// Writes the ticket's SQE, for the command that starts after `done` blocks of `work`.
template <class Work>
NVM_FN void write_sqe(Queue queue, u32 ticket, u32 cid, const Work& work, u32 done) {
    // Each use works these out again, which saves every kernel several registers.
    const auto rest = [&] { return work.after(queue.drive, done); };
    const auto place = [&] { return place_of(queue, cid, work.buffer, rest().offset); };
    const auto bytes = [&] { return next_bytes(queue.drive, rest()); };
    const Place first = place();
    const u64 prp1 = bytes() ? first.bus_address(first.within) : 0;
    // A PRP is dword aligned, so `prp1 % 4` is zero. This false dependency holds all four stores
    // back until PRP1 has been loaded. The GPU merges stores that are issued back to back, which
    // more than doubles the rate of an SQ in host memory.
    const Sqe sqe = {queue.sqe(ticket + static_cast<u32>(prp1) % 4)};
    sqe.set_prp1(prp1);
    write_fields(queue, sqe, cid, rest());
    if (static_cast<u32>(prp1) % NVM_PAGE_BYTES + bytes() <= NVM_PAGE_BYTES) return;
    const u64 prp2 = second_prp(queue, cid, place(), bytes());
    Sqe{queue.sqe(no_hoist(ticket))}.set_prp2(prp2);
}

}  // namespace detail
}  // namespace nvm
