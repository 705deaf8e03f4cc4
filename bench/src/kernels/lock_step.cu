// SPDX-License-Identifier: BSD-2-Clause
// The baseline: a block owns a queue and moves in lock step. Every thread writes an entry, one
// rings, every thread polls one completion, and one rings again. It needs no atomic, and the
// slowest command holds up the block.
//
// It stores an entry four bytes at a time, which makes it as fast as uPCIe's queue. With
// LOAD_WIDE_STORES it is the fastest lock step that we know.
//
// It keeps the counters that the host reads and no others, so its queues serve no other kernel.
#include "load.cuh"

namespace load {

// A barrier for the block that also tells whether any thread voted. On the host a block is a warp.
NVM_FN bool any_in_block(bool vote) {
#ifdef __CUDA_ARCH__
    return __syncthreads_or(vote);
#else
    syncwarp(~0u);
    return ballot_sync(~0u, vote);
#endif
}

NVM_FN void write_entry(Queue queue, u32 position, u32 id, const load_params& p, u32 chunk,
                        u64 offset) {
    const u64 entry = queue.sqe(position);
    const Place place(p.buffer.pages, p.buffer.page_shift, offset);
    const u64 words[8] = {u64{p.drive.nsid} << 32 | id << 16 | kRead,
                          0,
                          0,
                          place.bus_address(place.within),
                          0,
                          first_block(p, chunk),
                          blocks(p) - 1,
                          0};
#ifdef LOAD_WIDE_STORES
    NVM_UNROLL
    for (u32 i = 0; i < 4; ++i) store_chunk(entry + 16 * i, {words[2 * i], words[2 * i + 1]});
#else
    NVM_UNROLL
    for (u32 i = 0; i < 16; ++i) {
        store32_system(entry + 4 * i, static_cast<u32>(words[i / 2] >> i % 2 * 32));
    }
#endif
}

// Whether completion number `position` came in time, with success.
NVM_FN bool succeeds(Queue queue, u32 position) {
    const u64 deadline = now_ns() + queue.drive.timeout_ns();
    for (u32 polls = 1;; ++polls) {
        const u32 entry = queue.load_cqe(position);
        if (queue.is_new(entry, position)) {
            if (entry >> 17) queue.report(drive_error(entry >> 17), entry & 0xffff, kRead, 0);
            return !(entry >> 17);
        }
        if (polls % 1024 == 0 && now_ns() > deadline) break;
#ifndef __CUDA_ARCH__
        sleep_ns(0);
#endif
    }
    queue.report_and_stop(NVM_STALLED, kNoCid);
    return false;
}

}  // namespace load

NVM_KERNEL(nvm_load_lock_step, load_params, p) {
    using namespace load;
    const u32 width = p.threads / p.drive.queues;
    const u32 id = thread_in_block();
    const DeviceScoped queue = {{p.drive, block_index()}};
    const u64 doorbell = p.drive.doorbells + u64{2 * queue.index} * p.drive.doorbell_stride;
    const u64 offset = u64{queue.index * width + id} * p.bytes;
    u32 position = load32(queue.tickets());
    u64 completed = 0;
    Chunks chunks(p);
    for (const Timer timer;;) {
        chunks.advance();
        if (id < width) write_entry(queue, position + id, id, p, chunks.current(p), offset);
        if (any_in_block(id == 0 && completed && !timer.running(p))) break;
        if (id == 0) {
            // The block's entries must be where the drive reads them before the doorbell is.
            fence_system();
            store32_system(doorbell, (position + width) & (p.drive.sq_entries - 1));
        }
        if (any_in_block(id < width && !succeeds(queue, position + id))) break;
        position += width;
        completed += width;
        // The barrier came after every load of a completion.
        if (id == 0) {
            store32_system(doorbell + p.drive.doorbell_stride, position & (p.drive.cq_entries - 1));
        }
        if (id < width) check(p, chunks.current(p), offset);
    }
    if (id == 0) {
        store32(queue.tickets(), position);
        add64(queue.reaper(), completed * 2);
    }
}
