// SPDX-License-Identifier: BSD-2-Clause
// From a request to submission queue entries: the checks, the PRPs and the entry itself.
#pragma once

#include "nvm/detail/queue.cuh"

namespace nvm {
namespace detail {

// What is left of a request. A flush has no blocks, and its buffer is never looked at.
struct Transfer {
    u32 opcode;
    u32 blocks;
    u64 block;
    u64 offset;
    const nvm_buffer& buffer;
};

// Why the drive must not see `transfer`, or NVM_OK. No sum here can overflow.
NVM_FN u32 check(const nvm_drive& drive, const Transfer& transfer) {
    if (drive.flags & kCompiledOut) return NVM_WRONG_PATH;
    if (transfer.opcode == kFlush) return NVM_OK;
    if (transfer.opcode == kWrite && !(drive.flags & NVM_FLAG_WRITABLE)) return NVM_READ_ONLY;
    if (!transfer.blocks || transfer.block > drive.blocks ||
        transfer.blocks > drive.blocks - transfer.block) {
        return NVM_BAD_RANGE;
    }
    const nvm_buffer& buffer = transfer.buffer;
    if (buffer.owner != drive.owner) return NVM_BAD_BUFFER;
    if (transfer.offset > buffer.bytes ||
        u64{transfer.blocks} << drive.block_shift > buffer.bytes - transfer.offset) {
        return NVM_BAD_BOUNDS;
    }
    return transfer.offset % NVM_ALIGNMENT ? NVM_BAD_ALIGNMENT : NVM_OK;
}

NVM_FN u32 count_commands(const nvm_drive& drive, u32 blocks) {
    return blocks ? ((blocks - 1) >> drive.command_shift) + 1 : 1;
}

// The blocks of the transfer's next command.
NVM_FN u32 next_blocks(const nvm_drive& drive, const Transfer& transfer) {
    const u32 most = 1u << drive.command_shift;
    return transfer.blocks < most ? transfer.blocks : most;
}

// Neighbouring pages need not be neighbours on the bus, so every address comes from the table.
NVM_FN u64 bus_address(u64 pages, u32 page_shift, u64 offset) {
    return reinterpret_cast<const u64*>(pages)[offset >> page_shift] +
           (offset & ((1u << page_shift) - 1));
}

// PRP1 and PRP2 for `bytes` at `offset` in a buffer. Beyond two pages it fills the id's list, which
// always fits one page: commands are at most 2 MiB.
NVM_FN Chunk build_prps(Queue queue, u32 id, u64 pages, u32 page_shift, u64 offset, u32 bytes) {
    const u64 first = bus_address(pages, page_shift, offset);
    const u32 second = NVM_PAGE_BYTES - offset % NVM_PAGE_BYTES;
    if (bytes <= second) return {first, 0};
    if (bytes - second <= NVM_PAGE_BYTES) {
        return {first, bus_address(pages, page_shift, offset + second)};
    }
    const nvm_buffer& lists = queue.drive.lists;
    const u64 list = queue.serial(id) * queue.drive.list_bytes;
    u64 entry = lists.data + list;
    NVM_NO_UNROLL
    for (u32 at = second; at < bytes; at += NVM_PAGE_BYTES, entry += sizeof(u64)) {
        store_word(entry, bus_address(pages, page_shift, offset + at));
    }
    return {first, bus_address(lists.pages, lists.page_shift, list)};
}

// Writes the transfer's next command into the ticket's slot, and its record for the reaper.
NVM_FN void write_command(Queue queue, u32 ticket, u32 id, const Transfer& transfer,
                          u64 completion) {
    const nvm_drive& drive = queue.drive;
    const u32 blocks = next_blocks(drive, transfer);
    const u32 bytes = blocks << drive.block_shift;
    store_chunk(queue.record(id), {completion, transfer.block});
    store_chunk(queue.record(id) + 16,
                {transfer.buffer.data + transfer.offset, u64{transfer.opcode} << 32 | bytes});

    Chunk prps = {0, 0};
    if (blocks) {
        const bool staged = queue.has(NVM_FLAG_STAGED);
        prps = build_prps(queue, id, staged ? drive.bounce.pages : transfer.buffer.pages,
                          staged ? drive.bounce.page_shift : transfer.buffer.page_shift,
                          staged ? queue.bounce_offset(id) : transfer.offset, bytes);
    }
    const u64 entry = queue.sq_entry(ticket);
    store_chunk(entry, {u64{drive.nsid} << 32 | id << 16 | transfer.opcode, 0});
    store_chunk(entry + 16, {0, prps.low});
    store_chunk(entry + 32, {prps.high, transfer.block});
    store_chunk(entry + 48, {blocks ? blocks - 1 : 0, 0});
}

}  // namespace detail
}  // namespace nvm
