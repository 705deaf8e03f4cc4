// SPDX-License-Identifier: BSD-2-Clause
// Reading and writing an NVMe drive from a GPU kernel.
//
//     __global__ void sum(nvm::Drive drive, nvm::Buffer buffer) {
//         const auto thread = blockIdx.x * blockDim.x + threadIdx.x;
//         if (!nvm::read(drive, thread * 8, 8, buffer, thread * 4096ull).ok()) return;
//         ...
//     }
//
// Any thread may make any call: a whole warp, one lane, or lanes that have diverged. Every call
// returns, and the first failure reaches the host even if the kernel ignores it.
//
// Define NVM_DIRECT_ONLY to leave out the staged path, the ordering read, stripes and splitting at
// a drive's I/O boundary, which saves registers.
#pragma once

#include "nvm/detail/bytes.cuh"
#include "nvm/detail/passthrough.cuh"

namespace nvm {

using Drive = nvm_drive;
using Buffer = nvm_buffer;

// Global memory in which a request's result is left. It needs no initial value. It belongs to the
// request until that has ended, or, if the drive stopped, until the kernel has.
using Completion = nvm_completion;

class Status {
public:
    NVM_FN explicit Status(nvm_u32 word) : word_(word) {}

    NVM_FN bool ok() const { return word_ == NVM_OK; }
    NVM_FN nvm_code code() const { return static_cast<nvm_code>(word_ & 0xff); }

    // With NVM_DRIVE_ERROR, the completion's status field: 0x281 is an unrecovered read error.
    NVM_FN nvm_u32 nvme() const { return word_ >> 8; }

private:
    nvm_u32 word_;
};

// A transfer that was submitted. A default one has ended, with success.
class Request {
public:
    Request() = default;
    NVM_FN explicit Request(const detail::Pending& pending) : pending_(pending) {}

private:
    friend NVM_FN bool test(const Drive& drive, Request& request);
    friend NVM_FN Status wait(const Drive& drive, Request& request);

    detail::Pending pending_;
};

// Starts reading `blocks` blocks from LBA `block` into `buffer` at byte `offset`, a multiple of 16.
// It waits only for room in the queue, so a thread may submit any number before it waits for one.
NVM_FN Request submit_read(const Drive& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                           nvm_u64 offset, Completion* completion) {
    return Request(
        detail::start(drive, {detail::kRead, blocks, block, offset, buffer}, completion));
}

// Starts writing `blocks` blocks at LBA `block` from `buffer`. Data that other threads stored needs
// a barrier first, as it would for a load.
NVM_FN Request submit_write(const Drive& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                            nvm_u64 offset, Completion* completion) {
    return Request(
        detail::start(drive, {detail::kWrite, blocks, block, offset, buffer}, completion));
}

// Starts moving completed writes to stable storage. A flush may take 30 timeouts.
NVM_FN Request submit_flush(const Drive& drive, Completion* completion) {
    return Request(detail::start(drive, {detail::kFlush, 0, 0, 0, drive.bounce}, completion));
}

// Starts any I/O command, on a drive that is no stripe. Its data is `bytes` of `buffer` at
// `offset`: both multiples of 16, and at most the queues' request size. `bytes` must be just what
// the command moves, or the drive may write any memory; that is checked for the common commands.
NVM_FN Request submit_command(const Drive& drive, const Command& command, const Buffer& buffer,
                              nvm_u64 offset, nvm_u32 bytes, Completion* completion) {
    const detail::Passthrough own = {command.opcode, bytes, offset, buffer, command};
    return Request(detail::start_own(drive, own, completion));
}

// The same for a command that has no data.
NVM_FN Request submit_command(const Drive& drive, const Command& command, Completion* completion) {
    return submit_command(drive, command, drive.bounce, 0, 0, completion);
}

// Whether the request has ended; wait() then returns at once. A polling loop times out as wait()
// does.
NVM_FN bool test(const Drive& drive, Request& request) {
    detail::await(drive, request.pending_, true);
    return !request.pending_.completion;
}

// Waits for the request to end. After a successful read the data is visible to this thread.
NVM_FN Status wait(const Drive& drive, Request& request) {
    detail::await(drive, request.pending_, false);
    return Status(request.pending_.ticket_or_status);
}

// The blocking forms.
NVM_FN Status read(const Drive& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                   nvm_u64 offset) {
    return Status(detail::run_blocking(drive, {detail::kRead, blocks, block, offset, buffer}));
}

NVM_FN Status write(const Drive& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                    nvm_u64 offset) {
    return Status(detail::run_blocking(drive, {detail::kWrite, blocks, block, offset, buffer}));
}

NVM_FN Status flush(const Drive& drive) {
    return Status(detail::run_blocking(drive, {detail::kFlush, 0, 0, 0, drive.bounce}));
}

// Reads `bytes` from byte `offset` of the drive into any memory, with any alignment. Global
// memory is much the fastest. Bytes that are pinned in the page cache are copied from there, with
// no command.
NVM_FN Status pread(const Drive& drive, void* to, nvm_u64 bytes, nvm_u64 offset) {
    return Status(detail::read_bytes(drive, reinterpret_cast<nvm_u64>(to), bytes, offset));
}

}  // namespace nvm
