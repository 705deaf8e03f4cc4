// SPDX-License-Identifier: BSD-2-Clause
// Telling the drive of entries that have been written.
//
// Doorbell values must arrive in order, so groups take turns, and a turn costs two system fences.
// To make that a cost for many groups rather than for each, a group that has to wait marks its
// tickets as ready, and whoever has the turn rings for all the marked tickets that follow its own.
//
// A mark is one bit in a ring. It is flipped once a lap, so nobody has to clear it.
#pragma once

#include "nvm/detail/queue.cuh"

namespace nvm {
namespace detail {

// Marks 1 to 32 tickets.
NVM_FN void mark(Queue queue, u32 first, u32 count) {
    const u64 bits = u64{~0u >> (32 - count)} << first % 32;
    flip32(queue.marks(first), static_cast<u32>(bits));
    if (bits >> 32) flip32(queue.marks(first + 32), static_cast<u32>(bits >> 32));
}

// Where the marked tickets from `end` on stop, as far as one word a member shows. A ticket with no
// id has no mark, so the run ends within `ids` tickets. The ring holds twice that, so the last
// lap's marks there were made before the completions that gave us our ids, and cannot be stale.
NVM_FN u32 end_of_marks(Queue queue, Group group, u32 end) {
    const u32 base = (end & ~31u) + 32 * group.rank();
    // The caller's fence acquires the entries that the marks released.
    const u32 word = load32(queue.marks(base));
    u32 missing = base & queue.drive.mark_bits ? word : ~word;
    if (group.leads()) missing &= ~0u << end % 32;
    const u32 short_of = group.where(missing);
    return group.from(short_of ? lowest_one(short_of) : highest_one(group.lanes),
                      base + (missing ? lowest_one(missing) : 32));
}

// Has the drive told of the group's tickets, up to `end`. `told` is the queue's word at any time
// since they were taken. Returns false if the drive stopped. The wait needs no deadline: the group
// ahead has one, or is running.
NVM_FN bool publish(Queue queue, Group group, u32 first, u32 end, u64 told) {
    // The leader's fences must cover every member's entry, PRP list and data.
    group.sync();
    told = group.from_leader(told);
    const bool waits = static_cast<u32>(told) != first;
    if (group.leads()) {
        // Releases them to the group that will ring for us.
        if (waits) fence();
        mark(queue, first, end - first);
    }
    if (waits) {
        for (;; nap(50)) {
            const u32 stopped = queue.stopped();
            told = group.from_leader(group.leads() ? load64(queue.told()) : 0);
            if (!precedes(static_cast<u32>(told), first)) break;
            if (group.where(stopped)) return false;
        }
        if (!precedes(static_cast<u32>(told), end)) return true;
    }
    // A lone lane that did not wait is after latency, and likely has nobody behind it.
    if (waits || group.size() > 1) {
        end = end_of_marks(queue, group, end);
        // The leader's fences must cover the marks that every member saw.
        group.sync();
    }
    if (group.leads()) {
        // Ticket n got its id from completion n - ids, so the entries before that one have been
        // read. The ring is larger than the ids can fill, so the drive need only hear of batches.
        const u32 consumed = (end - queue.drive.ids) & ~(queue.drive.cq_batch - 1);
        const u32 known = static_cast<u32>(told >> 32);
        queue.tell(told, end, precedes(known, consumed) ? consumed : known);
    }
    return true;
}

}  // namespace detail
}  // namespace nvm
