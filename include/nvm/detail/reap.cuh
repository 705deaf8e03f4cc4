// SPDX-License-Identifier: BSD-2-Clause
// Completion. Whoever waits, for a result or for room, reaps for everyone:
//
//  1. Try the queue's lock. Read one entry a lane, keep the run of new ones, and unlock.
//  2. Outside the lock, so that many warps do it at once, copy staged data onward.
//  3. Leave each status where its request asked.
//  4. Hand each id on: that of completion n goes to ticket n + ids.
//
// The completion doorbell is left to that ticket's holder, who is about to ring anyway.
#pragma once

#include "nvm/detail/ordering.cuh"

namespace nvm {
namespace detail {

constexpr u32 kLingeringLooks = 12;

struct Reaped {
    u32 head;   // completions consumed before this attempt
    u32 lanes;  // the members that took one

    // The completions to come before number `due`, beyond those that one attempt takes.
    NVM_FN u32 ahead_of(u32 due) const { return precedes(due, head + 32) ? 0 : due - head - 32; }
};

// Step 1. `entry` is the last word of the completion, for the members that took one. A group that
// waits for completion number `due` and finds it next in line looks up to `looks` times.
NVM_FN Reaped claim_completions(Queue queue, Group group, u32 due, u32 looks, u32& entry) {
    // Relaxed is enough: the lock word carries the head, and guards nothing else.
    const u64 word = group.from_leader(group.leads() ? fetch_or64(queue.reaper(), 1) : 0);
    const u32 head = static_cast<u32>(word >> 1);
    if (word & 1) return {head, 0};

    // There are never more new entries than ids, so the run ends before it could lap a small ring.
    const bool in_reach = group.rank() < queue.drive.ids;
    u32 lanes;
    NVM_NO_UNROLL
    do {
        if (in_reach) entry = queue.load_completion(head + group.rank());
        lanes = leading_run(group.lanes,
                            group.where(in_reach && queue.is_new(entry, head + group.rank())));
    } while (!lanes && due - head < 32 && --looks);
    if (group.leads()) add64(queue.reaper(), u64{count_ones(lanes)} * 2 - 1);
    return {head, lanes};
}

// Step 2, and the ordering read. Returns false if the drive stopped before the data was in place.
NVM_FN bool land_data(Queue queue, Group group, bool succeeded, u32 id) {
    if (!queue.has(NVM_FLAG_STAGED) && !queue.has(NVM_FLAG_ORDERING_READ)) return true;
    const Chunk record = succeeded ? load_chunk(queue.record(id) + 16) : Chunk{0, 0};
    const bool is_read = succeeded && record.high >> 32 == kRead;
    if (queue.has(NVM_FLAG_STAGED)) {
        copy_each(group, is_read, record.low, queue.drive.bounce.data + queue.bounce_offset(id),
                  static_cast<u32>(record.high));
        return true;
    }
    if (!group.where(is_read)) return true;
    // The ordering read must start after every member's completion was seen,
    group.sync();
    const bool ordered = group.where(group.leads() && order_peer_writes(queue));
    // and end before any member reports its data.
    group.sync();
    return ordered;
}

// Keeps a request's first error.
NVM_FN void set_status(u64 completion, u32 status) {
    for (u64 state = load64(completion); !((state & ~kInUse) >> 32);) {
        const u64 found = compare_swap64(completion, state, state | u64{status} << 32);
        if (found == state) return;
        state = found;
    }
}

// `due` is the completion that the group would wait for if the drive kept order. If it `lingers`,
// it may keep the lock for a few microseconds, since each look then costs one load and not three.
NVM_FN Reaped reap(Queue queue, Group group, u32 due, bool lingers) {
    u32 entry = 0;
    // Looks into host memory would compete with the data.
    const u32 looks = lingers && !queue.has(NVM_FLAG_STAGED) ? kLingeringLooks : 1;
    const Reaped reaped = claim_completions(queue, group, due, looks, entry);
    if (!reaped.lanes) return reaped;

    const u32 id = entry & 0xffff;
    const u32 status = entry >> 17;
    u64 completion = 0;
    if (reaped.lanes & lane_bit()) {
        // Clearing the record catches a second completion of the same command.
        if (id < queue.drive.ids) completion = exchange64(queue.record(id), 0);
        if (!completion) queue.report_and_stop(NVM_STRAY, id);
    }
    const bool landed = land_data(queue, group, completion && !status, id);
    if (landed && completion) {
        if (status) {
            queue.report_command(drive_error(status), id);
            set_status(completion, drive_error(status));
        }
        if (kCompiledOut) {
            store64(NVM_AT(completion, nvm_completion, finished), now_ns());
        } else {
            // The reapers of a stripe's other members may be here for the same request, in any
            // order. To ask whether it is a stripe would cost ten registers.
            raise64(NVM_AT(completion, nvm_completion, finished), now_ns());
        }
        // Releases the data to the requester; and the record, list, bounce space and completion
        // entry to the id's next holder.
        fence();
        add64(completion, ~0ull);
        const u32 ticket = reaped.head + group.rank() + queue.drive.ids;
        store64(queue.free_id(ticket), u64{ticket} << 32 | id);
    }
    return reaped;
}

}  // namespace detail
}  // namespace nvm
