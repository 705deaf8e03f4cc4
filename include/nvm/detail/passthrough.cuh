// SPDX-License-Identifier: BSD-2-Clause
// I/O commands of a kernel's own. They take the steps of submit.cuh, and are never split.
// src/nvme/spec/effects.rs knows the same of each opcode.
#pragma once

#include "nvm/detail/wait.cuh"

namespace nvm {

// The fields of an I/O command that are the caller's. The library sets the CID, NSID and PRPs.
struct Command {
    unsigned char opcode = 0;
    nvm_u32 cdw2 = 0, cdw3 = 0;
    nvm_u32 cdw10 = 0, cdw11 = 0, cdw12 = 0, cdw13 = 0, cdw14 = 0, cdw15 = 0;
};

namespace detail {

constexpr u32 kCompare = 0x05;
constexpr u32 kDatasetManagement = 0x09;
constexpr u32 kVerify = 0x0c;
constexpr u32 kReservationReport = 0x0e;

NVM_FN u64 join_dwords(u32 low, u32 high) { return u64{high} << 32 | low; }

struct Passthrough {
    u32 opcode;
    u32 bytes;
    u64 offset;
    BufferView buffer;
    const Command& command;

    NVM_FN const Passthrough& after(DriveView, u32) const { return *this; }

    // Dwords 10 and 11, which are the starting LBA in every command that has one.
    NVM_FN u64 slba() const { return join_dwords(command.cdw10, command.cdw11); }

    // The bytes that the drive will move, if the specification says, and otherwise the caller's.
    NVM_FN u64 bytes_moved(DriveView drive) const {
        if (opcode == kRead || opcode == kWrite || opcode == kCompare)
            return u64{(command.cdw12 & 0xffff) + 1} << drive.block_shift();
        if (opcode == kDatasetManagement) return 16 * ((command.cdw10 & 0xff) + 1);
        if (opcode == kReservationReport) return 4 * (u64{command.cdw10} + 1);
        return opcode & (kToDrive | kFromDrive) ? bytes : 0;
    }

    NVM_FN bool keeps_data() const {
        return opcode == kFlush || opcode == kRead || opcode == kCompare || opcode == kVerify ||
               opcode == kReservationReport;
    }
};

NVM_FN u32 next_bytes(DriveView, const Passthrough& own) { return own.bytes; }

// Why the drive must not see `own`, or NVM_OK.
NVM_FN u32 check(DriveView drive, const Passthrough& own) {
    if (drive.flags() & kCompiledOut) return NVM_WRONG_PATH;
    if (is_striped(drive) || is_mapped(drive)) return NVM_BAD_RANGE;
    if (!own.keeps_data() && !(drive.flags() & NVM_FLAG_WRITABLE)) return NVM_READ_ONLY;
    const u32 most = 1u << (drive.command_shift() + drive.block_shift());
    if (own.bytes != own.bytes_moved(drive) || own.bytes > most) return NVM_BAD_BOUNDS;
    if (own.bytes % NVM_ALIGNMENT) return NVM_BAD_ALIGNMENT;
    if (!own.bytes) return NVM_OK;
    return check_buffer(drive, own.buffer, own.offset, own.bytes);
}

// Fills bounce space whichever way the data goes, so that what the drive does not write stays as
// it was.
NVM_FN void stage(Queue queue, Group group, bool mine, u32 cid, const Passthrough& own) {
    copy_each(group, queue.drive.bounce().data() + queue.bounce_offset(cid),
              own.buffer.data() + own.offset, mine ? own.bytes : 0);
}

template <class ScopedQueue>
NVM_FN void write_record(ScopedQueue queue, u32 cid, u64 completion, const Passthrough& own) {
    write_record(queue, cid, completion, own.slba(), own.buffer.data() + own.offset,
                 own.opcode | NVM_OWN_COMMAND, own.bytes);
}

NVM_FN void write_fields(Queue queue, Sqe sqe, u32 cid, const Passthrough& own) {
    const Command& command = own.command;
    sqe.set_header(own.opcode, cid, queue.nsid(), join_dwords(command.cdw2, command.cdw3));
    sqe.set_slba(own.slba());
    sqe.set_cdw12_to_15(
        {join_dwords(command.cdw12, command.cdw13), join_dwords(command.cdw14, command.cdw15)});
}

template <class ScopedQueue>
NVM_FN Pending start_own(ScopedQueue queue, const Passthrough& own, nvm_completion* result) {
    const DriveView drive = queue.drive;
    const Group group = Group::labeled_partition(Site::kCommand, queue.key());
    const u64 completion = reinterpret_cast<u64>(result);
    u32 status = is_global(result) ? check(drive, own) : u32{NVM_BAD_COMPLETION};
    if (status) {
        queue.report(status, kNoCid, own.opcode | NVM_OWN_COMMAND, own.slba());
    } else {
        store64(queue.state_of(completion), kInUse | 1);
        store64(NVM_AT(completion, nvm_completion, finished), 0);
    }
    const u32 waiting = group.ballot(!status);
    u32 end = 0;
    // If the drive stops meanwhile, the wait finds that out.
    if (waiting) submit_round(queue, group, waiting, own, 0, completion, end);
    return {status ? 0 : completion,
            timeout_start(drive, own.opcode),
            {queue.index},
            status ? status : end - 1};
}

}  // namespace detail
}  // namespace nvm
