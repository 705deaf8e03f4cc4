// SPDX-License-Identifier: BSD-2-Clause
// Ringing the SQ doorbell for SQEs that have been written.
//
// Doorbell values must arrive in order, so one group rings at a time, at the cost of a system
// fence. To share that cost, a group that has to wait marks its tickets as ready, and the group
// that rings includes all the marked tickets that follow its own.
//
// A mark is one bit in a ring. It is flipped once a lap, so nobody has to clear it.
#pragma once

#include "nvm/detail/scope.cuh"

namespace nvm {
namespace detail {

// Marks 1 to 32 tickets.
template <class ScopedQueue>
NVM_FN void mark(ScopedQueue queue, u32 first, u32 count) {
    const u64 bits = u64{~0u >> (32 - count)} << first % 32;
    flip32(queue.marks(first), static_cast<u32>(bits));
    if (bits >> 32) flip32(queue.marks(first + 32), static_cast<u32>(bits >> 32));
}

// The first unmarked ticket at or after `end`, reading one word of marks per lane. A ticket with no
// CID has no mark, so the run ends within `cids` tickets. The ring holds twice that, so the last
// lap's marks there were made before the completions that gave us our CIDs, and cannot be stale.
template <class ScopedQueue>
NVM_FN u32 end_of_marks(ScopedQueue queue, Group group, u32 end) {
    const u32 base = (end & ~31u) + 32 * group.rank();
    // The caller's fence acquires the SQEs that the marks released.
    const u32 word = load32(queue.marks(base));
    u32 missing = base & queue.mark_bits() ? word : ~word;
    if (group.is_leader()) missing &= ~0u << end % 32;
    const u32 short_of = group.ballot(missing);
    return group.shfl(short_of ? lowest_one(short_of) : highest_one(group.lanes),
                      base + (missing ? lowest_one(missing) : 32));
}

// Doorbell coalescing. Each doorbell's system fence slows the whole GPU, and a drive that has many
// of this queue's commands yet to fetch is in no hurry for ours. So the group that has the turn
// lets others catch up, for at most half of the time that the fastest queue needs for that backlog.
template <class ScopedQueue>
NVM_FN void coalesce(ScopedQueue queue, u32 first) {
    // A block's groups wait for no trip to L2, so fewer of them would meet by chance.
    constexpr int kShortBacklog = ScopedQueue::kIsBlock ? 64 : 256, kNsPerCommand = 16;
    // The CQ of the staged path is a round trip over PCIe away.
    if (queue.cids() <= kShortBacklog || queue.has(NVM_FLAG_STAGED)) return;
    const u32 reaped = static_cast<u32>(load64(queue.reaper()) >> 1);
    if (static_cast<int>(first - reaped) <= kShortBacklog) return;
    const int backlog = (first - queue.load_sq_head(reaped - 1)) & (queue.drive.sq_entries() - 1);
    if (backlog > kShortBacklog) sleep_ns(min(backlog - kShortBacklog, 1024) * kNsPerCommand);
}

// Rings the SQ doorbell for this group's SQEs, tickets `first` to `end`, in ticket order.
// `doorbell_shadow` was loaded at any time since the tickets were taken. Returns false if the drive
// stopped. The wait needs no deadline: the group ahead has one, or is running.
template <class ScopedQueue>
NVM_FN bool publish(ScopedQueue queue, Group group, u32 first, u32 end, u64 doorbell_shadow) {
    // The leader's fences must cover every lane's SQE, PRP list and data.
    group.sync();
    doorbell_shadow = group.shfl_leader(doorbell_shadow);
    const bool waits = static_cast<u32>(doorbell_shadow) != first;
    if (group.is_leader()) {
        // Releases our SQEs to the group that will ring for us.
        if (waits) queue.fence();
        mark(queue, first, end - first);
    }
    if (waits) {
        // The group ahead may be other lanes of this warp. Under compute-sanitizer, groups that
        // only ever sleep briefly can keep those lanes from running, so the sleeps grow.
        constexpr u32 kLongestSleepNs = 1000000;
        for (u32 ns = 50;; ns = min(ns + ns / 32, kLongestSleepNs)) {
            const u32 stopped = queue.stopped();
            doorbell_shadow =
                group.shfl_leader(group.is_leader() ? load64(queue.doorbell_shadow()) : 0);
            if (!precedes(static_cast<u32>(doorbell_shadow), first)) break;
            if (group.ballot(stopped)) return false;
            sleep_ns(ns);
        }
        if (!precedes(static_cast<u32>(doorbell_shadow), end)) return true;
    }
    // A lone lane that did not wait likely has nobody behind it, and skips the scan for latency.
    if (waits || group.size() > 1) {
        coalesce(queue, first);
        end = end_of_marks(queue, group, end);
        // The leader's fences must cover the marks that every lane saw.
        group.sync();
    }
    if (group.is_leader()) {
        // Ticket n got its CID from CQE n - cids, so the CQEs before that one have been read. The
        // CQ has more entries than there are CIDs, so its doorbell need only move in batches.
        const u32 consumed = (end - queue.cids()) & ~(queue.drive.cq_batch() - 1);
        const u32 known = static_cast<u32>(doorbell_shadow >> 32);
        ring_doorbells(queue, doorbell_shadow, end, precedes(known, consumed) ? consumed : known);
        if constexpr (ScopedQueue::kIsBlock) {
            // The host follows progress by the count in global memory, whose lock the block keeps.
            raise64(DeviceScoped{queue}.reaper(), load64(queue.reaper()) | 1);
        }
    }
    return true;
}

}  // namespace detail
}  // namespace nvm
