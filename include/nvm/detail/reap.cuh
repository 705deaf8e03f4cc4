// SPDX-License-Identifier: BSD-2-Clause
// Completion. Whoever waits, for a result or for room, reaps for everyone:
//
//  1. Try the queue's lock. Read one CQE per lane, keep the run of new ones, and unlock.
//  2. Outside the lock, so that many warps do it at once, copy staged data onward.
//  3. Leave each status where its request asked.
//  4. Hand each CID on: that of CQE n goes to ticket n + cids.
//
// The CQ doorbell is left to that ticket's holder, who is about to ring anyway.
#pragma once

#include "nvm/detail/ordering.cuh"

namespace nvm {
namespace detail {

constexpr u32 kLingeringPolls = 12;

struct Reaped {
    u32 head;   // completions consumed before this attempt
    u32 lanes;  // the lanes that took a CQE

    // The completions to come before number `due`, beyond those that one attempt takes.
    NVM_FN u32 ahead_of(u32 due) const { return precedes(due, head + 32) ? 0 : due - head - 32; }
};

// Step 1. Sets `entry` to the CQE's dword 3, in the lanes that took one. A group that waits for CQE
// number `due`, and finds that it is next, polls up to `attempts` times.
template <class ScopedQueue>
NVM_FN Reaped claim_completions(ScopedQueue queue, Group group, u32 due, u32 attempts, u32& entry) {
    // Relaxed is enough: the lock word carries the head, and guards nothing else.
    const u64 word = group.shfl_leader(group.is_leader() ? fetch_or64(queue.reaper(), 1) : 0);
    const u32 head = static_cast<u32>(word >> 1);
    if (word & 1) return {head, 0};

    // There are never more new CQEs than CIDs, so the run ends before it could lap a small ring.
    const bool in_reach = group.rank() < queue.cids();
    u32 lanes;
    NVM_NO_UNROLL
    do {
        if (in_reach) entry = queue.load_cqe(head + group.rank());
        lanes = leading_run(group.lanes,
                            group.ballot(in_reach && queue.is_new(entry, head + group.rank())));
    } while (!lanes && due - head < 32 && --attempts);
    if (group.is_leader()) add64(queue.reaper(), u64{count_ones(lanes)} * 2 - 1);
    return {head, lanes};
}

// Step 2, and the ordering read. Returns false if the drive stopped before the data was in place.
NVM_FN bool land_data(Queue queue, Group group, bool succeeded, u32 cid) {
    if (!queue.has(NVM_FLAG_STAGED) && !queue.has(NVM_FLAG_ORDERING_READ)) return true;
    const Chunk record = succeeded ? load_chunk(queue.record(cid) + 16) : Chunk{0, 0};
    const bool is_read = record.high >> 32 & kFromDrive;
    if (queue.has(NVM_FLAG_STAGED)) {
        copy_each(group, record.low, queue.drive.bounce().data() + queue.bounce_offset(cid),
                  is_read ? static_cast<u32>(record.high) : 0);
        return true;
    }
    if (!group.ballot(is_read)) return true;
    // The ordering read must start after every lane's CQE was seen,
    group.sync();
    const bool ordered = group.ballot(group.is_leader() && order_peer_writes(queue));
    // and end before any lane reports its data.
    group.sync();
    return ordered;
}

// Keeps a request's first error.
template <class Word>
NVM_FN void set_status(Word completion_state, u32 status) {
    for (u64 state = load64(completion_state); !((state & ~kInUse) >> 32);) {
        const u64 found = compare_swap64(completion_state, state, state | u64{status} << 32);
        if (found == state) return;
        state = found;
    }
}

// `due` is the completion that the group would wait for if the drive kept order. If it `lingers`,
// it may keep the lock for a few microseconds, since each poll then costs one load and not three.
template <class ScopedQueue>
NVM_FN Reaped reap(ScopedQueue queue, Group group, u32 due, bool lingers) {
    u32 entry = 0;
    // Polls of host memory would compete with the data.
    const u32 attempts = lingers && !queue.has(NVM_FLAG_STAGED) ? kLingeringPolls : 1;
    const Reaped reaped = claim_completions(queue, group, due, attempts, entry);
    if (!reaped.lanes) return reaped;

    u64 completion = 0;
    if (reaped.lanes & lane_bit()) {
        const u32 cid = cqe_cid(entry);
        // Clearing the word catches a second completion of the same command.
        if (cid < queue.cids()) completion = exchange64(queue.requester(cid), 0);
        if (!completion) queue.report_and_stop(NVM_STRAY, cid);
    }
    const bool landed = land_data(queue, group, completion && !cqe_status(entry), cqe_cid(entry));
    if (landed && completion) {
        const u32 cid = cqe_cid(no_hoist(entry)), status = cqe_status(no_hoist(entry));
        if (status) {
            queue.report_command(drive_error(status), cid);
            set_status(queue.state_of(completion), drive_error(status));
        }
        // The reapers of the request's other commands may be here too, in any order.
        if (queue.is_timed(completion))
            raise64(NVM_AT(completion, nvm_completion, finished), now_ns());
        // Releases the data to the requester; and the record, list, bounce space and CQE to
        // the CID's next holder.
        queue.fence();
        add64(queue.state_of(completion), ~0ull);
        const u32 ticket = reaped.head + group.rank() + queue.cids();
        store64(queue.free_cid(ticket), u64{ticket} << 32 | cid);
    }
    return reaped;
}

}  // namespace detail
}  // namespace nvm
