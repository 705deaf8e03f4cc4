// SPDX-License-Identifier: BSD-2-Clause
// How emu-gpu runs the commands that a warp holds, one a lane.
#pragma once

#include "media.cuh"
#include "nvm/detail/queue.cuh"

namespace emu {

NVM_FN u32 opcode_of(const nvm_emu_command& command) { return command.header & 0xff; }

NVM_FN u32 validate(const nvm_emu& emu, const nvm_emu_command& command) {
    const u32 opcode = opcode_of(command);
    if (opcode > kRead) return kInvalidOpcode;
    if (command.header & 0xff00) return kInvalidField;  // fused, or SGLs
    if (command.nsid != 1) return kInvalidNamespace;
    if (opcode == kFlush) return 0;
    if (u64{command.blocks} << emu.block_shift > emu.max_bytes) return kInvalidField;
    if (command.block > emu.blocks || command.blocks > emu.blocks - command.block) {
        return kOutOfRange;
    }
    if (opcode == kWrite && !emu.table) return kWriteProtected;
    if (emu.faults.error_block - command.block >= command.blocks) return 0;
    return opcode == kRead ? kReadError : kWriteFault;
}

// Under data=head, a read moves the first 16 bytes and no more.
NVM_FN u32 read_head(const nvm_emu& emu, const nvm_emu_command& command, LastWindow& last) {
    const u64 address = last.translate(emu, command.prp1);
    if (command.prp1 % sizeof(Chunk)) return kPrpOffsetInvalid;
    if (!address) return kTransferError;
    store_chunk(address, pattern_chunk(pattern_offset(emu, command.block), 0));
    return 0;
}

// Moves the data of every lane that has a valid read or write, and returns its status.
NVM_FN u32 move_data(const nvm_emu& emu, Group warp, bool moves, const nvm_emu_command& command) {
    const bool reads = opcode_of(command) == kRead;
    Walk walk(emu, command.prp1, command.prp2, moves ? command.blocks << emu.block_shift : 0);
    const bool written = emu.table && load64(NVM_AT(emu.counters, nvm_emu_counters, stored));
    const bool fast = reads && !written && !emu.faults.any && command.prp1 % sizeof(Chunk) == 0;
    read_pattern(emu, warp, fast, pattern_offset(emu, command.block), walk);
    for (u32 i = 0; moves && !fast && !walk.status && i < command.blocks; ++i) {
        if (reads) {
            read_block(emu, command.block + i, walk);
        } else {
            write_block(emu, command.block + i, walk);
        }
    }
    return walk.status;
}

// Under lazy-data the last batch of reads is held back, whichever queue it came from. This lands
// it, and holds back the commands of the lanes that `withhold`.
NVM_FN void swap_withheld(const nvm_emu& emu, Group warp, bool withhold,
                          const nvm_emu_command& command) {
    const u64 lock = NVM_AT(emu.counters, nvm_emu_counters, lazy_lock);
    while (warp.ballot(warp.is_leader() && compare_swap32(lock, 0, 1))) sleep_ns(100);
    // Acquires the last holder's batch, and the data that it landed,
    fence();
    // for the whole warp.
    warp.sync();
    nvm_emu_command& slot = reinterpret_cast<nvm_emu_command*>(emu.withheld)[lane()];
    const nvm_emu_command earlier = slot;
    move_data(emu, warp, earlier.blocks, earlier);
    slot = withhold ? command : nvm_emu_command{};
    // Every lane's part
    warp.sync();
    // is released with the lock.
    fence();
    if (warp.is_leader()) store32(lock, 0);
}

// Runs the command of every lane that has one, and returns its status.
NVM_FN u32 execute(const nvm_emu& emu, Group warp, bool mine, const nvm_emu_command& command,
                   LastWindow& last) {
    const u32 status = mine ? validate(emu, command) : 0;
    bool moves = mine && !status && opcode_of(command) != kFlush && !(command.marks & NVM_EMU_LOSE);
    if (emu.heads_only) return moves ? read_head(emu, command, last) : status;
    if (emu.faults.lazy_data && !emu.host_memory) {
        const bool withhold = moves && opcode_of(command) == kRead;
        swap_withheld(emu, warp, withhold, command);
        moves &= !withhold;
    }
    return status | move_data(emu, warp, moves, command);
}

}  // namespace emu
