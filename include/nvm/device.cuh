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
// Each call takes a Drive, whose queues all threads share, or a BlockQueue.
//
// Define NVM_DIRECT_ONLY to leave out the staged path, the ordering read, stripes and splitting at
// a drive's I/O boundary, which saves registers.
#pragma once

#include "nvm/detail/bytes.cuh"
#include "nvm/detail/handover.cuh"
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

// A queue pair that one block has to itself, with its state in shared memory. On a stripe, the
// block has a queue pair of each member.
//
//     __shared__ nvm::BlockQueue::Storage storage;
//     const nvm::BlockQueue queue(drive, storage);
//     nvm::read(queue, block, blocks, buffer, offset);
//
// While a block has a BlockQueue, nobody may make calls on the Drive itself.
class BlockQueue {
public:
    // 25 KiB of shared memory, with any contents.
    using Storage = detail::BlockState;

    // All threads of the block must call this, as they would __syncthreads(). It waits for a free
    // queue. If no block returns one for a whole timeout, the drive stops with NVM_NO_QUEUE.
    NVM_FN BlockQueue(const Drive& drive, Storage& storage) : drive_(drive), storage_(storage) {
        using namespace detail;
        // Every thread has finished with what `storage` held before.
        sync_block();
        if (thread_in_block() < 32)
            take_row(drive, storage, Group{~0u >> (32 - detail::min(block_threads(), 32u))});
        store64(shared_word(&storage.completions[thread_in_block()]), 0);
        // Every thread sees the queue's state.
        sync_block();
    }

    // A BlockQueue refers to its Drive, which must outlive it.
    BlockQueue(const Drive&&, Storage&) = delete;
    BlockQueue(const BlockQueue&) = delete;
    BlockQueue& operator=(const BlockQueue&) = delete;

    // Threads leave at their own pace, and the last returns the queue. A thread must have waited
    // for all of its requests.
    NVM_FN ~BlockQueue() {
        using namespace detail;
        const Group group = Group::labeled_partition(Site::kLeave, shared_word(&storage_).address);
        // The leader's fence must cover what every lane did with the queue.
        group.sync();
        u32 threads = 0;
        if (group.is_leader()) {
            // Releases that to the last group,
            fence_block();
            threads = fetch_add32(shared_word(&storage_.threads), -group.size());
            // which acquires it here.
            fence_block();
        }
        if (group.shfl_leader(threads) != group.size()) return;
        // What the leader has acquired must hold for all lanes.
        group.sync();
        if (load32(shared_word(&storage_.is_taken))) return_row(own_queue(*this), group);
    }

private:
    friend NVM_FN detail::BlockScoped detail::own_queue(const BlockQueue& queue);

    const Drive& drive_;
    Storage& storage_;
};

NVM_FN detail::BlockScoped detail::own_queue(const BlockQueue& queue) {
    return {{queue.drive_, load32(shared_word(&queue.storage_.row))}, &queue.storage_};
}

// A transfer that was submitted. A default one has ended, with success. Its type keeps it to the
// scope of the call that made it.
template <class ScopedQueue>
class BasicRequest {
public:
    BasicRequest() = default;
    NVM_FN explicit BasicRequest(const detail::Pending& pending) : pending_(pending) {}

private:
    friend NVM_FN detail::Pending& pending_of(BasicRequest& request) { return request.pending_; }

    detail::Pending pending_;
};

using Request = BasicRequest<detail::DeviceScoped>;
using BlockRequest = BasicRequest<detail::BlockScoped>;

// The request of calls on a `Source`, which is a Drive or a BlockQueue.
template <class Source>
using RequestOf = BasicRequest<decltype(detail::own_queue(*static_cast<const Source*>(nullptr)))>;

// Starts reading `blocks` blocks from LBA `block` into `buffer` at byte `offset`, a multiple of 16.
// It waits only for room in the queue, so a thread may submit any number before it waits for one.
template <class Source>
NVM_FN RequestOf<Source> submit_read(const Source& drive, nvm_u64 block, nvm_u32 blocks,
                                     const Buffer& buffer, nvm_u64 offset, Completion* completion) {
    return RequestOf<Source>(detail::start(
        detail::own_queue(drive), {detail::kRead, blocks, block, offset, buffer}, completion));
}

// Starts writing `blocks` blocks at LBA `block` from `buffer`. Data that other threads stored needs
// a barrier first, as it would for a load.
template <class Source>
NVM_FN RequestOf<Source> submit_write(const Source& drive, nvm_u64 block, nvm_u32 blocks,
                                      const Buffer& buffer, nvm_u64 offset,
                                      Completion* completion) {
    return RequestOf<Source>(detail::start(
        detail::own_queue(drive), {detail::kWrite, blocks, block, offset, buffer}, completion));
}

// Starts moving completed writes to stable storage. A flush may take 30 timeouts.
template <class Source>
NVM_FN RequestOf<Source> submit_flush(const Source& drive, Completion* completion) {
    const auto queue = detail::own_queue(drive);
    return RequestOf<Source>(
        detail::start(queue, {detail::kFlush, 0, 0, 0, queue.drive.bounce()}, completion));
}

// Starts any I/O command, on a drive that is no stripe. Its data is `bytes` of `buffer` at
// `offset`: both multiples of 16, and at most the queues' request size. `bytes` must be just what
// the command moves, or the drive may write any memory; that is checked for the common commands.
template <class Source>
NVM_FN RequestOf<Source> submit_command(const Source& drive, const Command& command,
                                        const Buffer& buffer, nvm_u64 offset, nvm_u32 bytes,
                                        Completion* completion) {
    const detail::Passthrough own = {command.opcode, bytes, offset, buffer, command};
    return RequestOf<Source>(detail::start_own(detail::own_queue(drive), own, completion));
}

// Starts an I/O command that has no data.
template <class Source>
NVM_FN RequestOf<Source> submit_command(const Source& drive, const Command& command,
                                        Completion* completion) {
    const auto queue = detail::own_queue(drive);
    const detail::Passthrough own = {command.opcode, 0, 0, queue.drive.bounce(), command};
    return RequestOf<Source>(detail::start_own(queue, own, completion));
}

// Whether the request has ended; wait() then returns at once. A polling loop times out as wait()
// does.
template <class Source>
NVM_FN bool test(const Source& drive, RequestOf<Source>& request) {
    detail::await(detail::own_queue(drive), pending_of(request), true);
    return !pending_of(request).completion;
}

// Waits for the request to end. After a successful read the data is visible to this thread.
template <class Source>
NVM_FN Status wait(const Source& drive, RequestOf<Source>& request) {
    detail::await(detail::own_queue(drive), pending_of(request), false);
    return Status(pending_of(request).ticket_or_status);
}

// The blocking forms. The second template parameter keeps them out of the way of libc's functions
// with the same names.
template <class Source, class = RequestOf<Source>>
NVM_FN Status read(const Source& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                   nvm_u64 offset) {
    return Status(detail::run_blocking(detail::own_queue(drive),
                                       {detail::kRead, blocks, block, offset, buffer}));
}

template <class Source, class = RequestOf<Source>>
NVM_FN Status write(const Source& drive, nvm_u64 block, nvm_u32 blocks, const Buffer& buffer,
                    nvm_u64 offset) {
    return Status(detail::run_blocking(detail::own_queue(drive),
                                       {detail::kWrite, blocks, block, offset, buffer}));
}

template <class Source, class = RequestOf<Source>>
NVM_FN Status flush(const Source& drive) {
    const auto queue = detail::own_queue(drive);
    return Status(detail::run_blocking(queue, {detail::kFlush, 0, 0, 0, queue.drive.bounce()}));
}

// Reads `bytes` from byte `offset` of the drive into any memory, with any alignment. Global
// memory is much the fastest. Bytes that are pinned in the page cache are copied from there, with
// no command.
template <class Source, class = RequestOf<Source>>
NVM_FN Status pread(const Source& drive, void* to, nvm_u64 bytes, nvm_u64 offset) {
    return Status(detail::read_bytes(drive, reinterpret_cast<nvm_u64>(to), bytes, offset));
}

}  // namespace nvm
