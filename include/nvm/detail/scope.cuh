// SPDX-License-Identifier: BSD-2-Clause
// The state of a queue's protocol, at the two scopes at which threads can share it.
//
// Submission and completion are written once, as templates over a ScopedQueue, which is one of the
// two structures here. Each says where the protocol's words are. The type of a word's address then
// picks the loads, stores and atomics of that scope.
#pragma once

#include "nvm/detail/queue.cuh"

namespace nvm {
namespace detail {

// A queue that any thread of the GPU may use. Its state is in global memory.
struct DeviceScoped : Queue {
    static constexpr bool kIsBlock = false;

    // The queue of another member, if this queue is the first of its row.
    NVM_FN DeviceScoped of_member(u32 member) const { return {{drive, index + member, absent}}; }

    // Equal in the lanes that have the same row of queues.
    NVM_FN u64 key() const { return state(); }

    NVM_FN u32 cids() const { return drive.cids(); }
    NVM_FN u32 slots() const { return drive.sq_entries(); }
    NVM_FN u32 mark_bits() const { return drive.mark_bits(); }

    NVM_FN u64 tickets() const { return NVM_AT(state(), nvm_queue_state, tickets); }
    NVM_FN u64 doorbell_shadow() const { return NVM_AT(state(), nvm_queue_state, doorbell_shadow); }
    NVM_FN u64 reaper() const { return NVM_AT(state(), nvm_queue_state, reaper); }
    NVM_FN u64 block_lock() const { return NVM_AT(state(), nvm_queue_state, block_lock); }

    // Where the holder of `ticket` will find its CID.
    NVM_FN u64 free_cid(u32 ticket) const {
        const u32 slot = no_hoist(index) * slots() + (ticket & (slots() - 1));
        return drive.free_cids() + u64{slot} * sizeof(u64);
    }

    // The word that holds the mark of `ticket`.
    NVM_FN u64 marks(u32 ticket) const {
        return drive.marks() +
               (no_hoist(index) * mark_bits() + (ticket & (mark_bits() - 1))) / 32 * 4;
    }

    // The word that holds the completion of the command in flight under `cid`, or 0.
    NVM_FN u64 requester(u32 cid) const { return record(cid); }

    NVM_FN void set_requester(u32 cid, u64 completion, u64 lba) const {
        store_chunk(record(cid), {completion, lba});
    }

    // The word that holds a completion's status and its count of commands.
    NVM_FN u64 state_of(u64 completion) const { return completion; }

    // Whether anyone can read when a request finished. A blocking call's completion is the
    // library's.
    NVM_FN bool is_timed(u64 completion) const {
        return (no_hoist(completion) - drive.completion_pool()) / sizeof(nvm_completion) >
               drive.pool_mask();
    }

    // Borrows a completion for a blocking call. There are more of them than threads that can run at
    // once, and one is lost only when the drive has stopped; then this returns 0.
    NVM_FN u64 borrow_completion() const {
        // An odd number of warps a step visits every completion of this lane.
        for (u32 at = warp_index() * 32 + lane();; at += 32 * 4099) {
            const u64 completion =
                drive.completion_pool() + (at & drive.pool_mask()) * sizeof(nvm_completion);
            if (!compare_swap64(completion, 0, kInUse)) return completion;
            if (stopped()) return 0;
        }
    }

    NVM_FN void fence() const { detail::fence(); }
};

constexpr u32 kMostBlockThreads = 1024;

// A block's row of queues, in shared memory. The members of a stripe have equal parts of each
// array.
struct BlockState {
    u64 free_cids[NVM_BLOCK_SLOTS];
    u64 requesters[NVM_BLOCK_SLOTS];
    u64 completions[kMostBlockThreads];  // for each thread's blocking call
    u64 doorbell_shadows[NVM_MOST_MEMBERS];
    u64 reapers[NVM_MOST_MEMBERS];
    u32 tickets[NVM_MOST_MEMBERS];
    u32 marks[2 * NVM_BLOCK_SLOTS / 32];
    u32 row;       // the index of its first queue
    u32 is_taken;  // 0 if the block got no queues, and has stopped the drive
    u32 threads;   // those that still have their BlockQueue
};

// A queue that one block has to itself. Its state is in shared memory, and has the same meaning as
// at device scope. Only the stop flag, and the records' other fields, stay in global memory.
struct BlockScoped : Queue {
    static constexpr bool kIsBlock = true;
    BlockState* shared;
    u32 part = 0;  // of the arrays in `shared`: the member's number

    NVM_FN BlockScoped of_member(u32 member) const {
        return {{drive, index + member, absent}, shared, member};
    }

    NVM_FN u64 key() const { return shared_word(shared).address; }

    NVM_FN u32 cids() const { return min(drive.cids(), slots() - 1); }

    NVM_FN u32 slots() const {
        return NVM_BLOCK_SLOTS >> highest_one(2 * count_members(drive) - 1);
    }

    NVM_FN u32 mark_bits() const { return 2 * slots(); }

    NVM_FN SharedWord tickets() const { return shared_word(&shared->tickets[part]); }
    NVM_FN SharedWord doorbell_shadow() const {
        return shared_word(&shared->doorbell_shadows[part]);
    }
    NVM_FN SharedWord reaper() const { return shared_word(&shared->reapers[part]); }

    NVM_FN SharedWord free_cid(u32 ticket) const {
        return shared_word(&shared->free_cids[part * slots() + (ticket & (slots() - 1))]);
    }

    NVM_FN SharedWord marks(u32 ticket) const {
        return shared_word(
            &shared->marks[(part * mark_bits() + (ticket & (mark_bits() - 1))) / 32]);
    }

    NVM_FN SharedWord requester(u32 cid) const {
        return shared_word(&shared->requesters[part * slots() + cid]);
    }

    NVM_FN void set_requester(u32 cid, u64 completion, u64 lba) const {
        store64(requester(cid), completion);
        store_word(NVM_AT(record(cid), nvm_record, lba), lba);
    }

    NVM_FN BlockWord state_of(u64 completion) const { return {completion}; }

    NVM_FN bool is_timed(u64 completion) const {
        return completion - reinterpret_cast<u64>(shared->completions) >=
               sizeof shared->completions;
    }

    // The thread's own completion, or 0 if that was lost when the drive stopped.
    NVM_FN u64 borrow_completion() const {
        const u64* const own = &shared->completions[thread_in_block()];
        return load64(shared_word(own)) ? 0 : reinterpret_cast<u64>(own);
    }

    NVM_FN void fence() const { fence_block(); }
};

// Rings the SQ and CQ doorbells that differ from `before`, the doorbell shadow's value. Storing the
// new shadow lets the next group ring.
template <class ScopedQueue>
NVM_FN void ring_doorbells(ScopedQueue queue, u64 before, u32 commands, u32 completions) {
    // SQEs, PRP lists and data must be where the drive reads them, CQEs must have been read, and
    // the previous group's doorbell stores sent, before ours are.
    fence_system();
    const bool in_order = queue.store_doorbells(before, commands, completions);
    // Our doorbell values must reach the drive before the next group's. In the PTX memory model the
    // queue's own scope is enough. This fence and store are a release; the next thread's load of
    // the shadow and its system fence are an acquire; and both threads are in that scope. So our
    // doorbell stores precede its own in causality order, and by the coherence axiom they land in
    // that order. With no fence at all they do not, on an H200.
    queue.fence();
    store64(queue.doorbell_shadow(), u64{completions} << 32 | commands);
    if (!in_order) queue.report_and_stop(NVM_INTERNAL, kNoCid);
}

}  // namespace detail
}  // namespace nvm
