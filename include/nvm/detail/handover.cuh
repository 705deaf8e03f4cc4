// SPDX-License-Identifier: BSD-2-Clause
// How a block takes a row of queues, and returns it. One group does each for the whole block.
//
// A queue changes hands only when it is idle, and its state then follows from its counters. To
// take a row, the group:
//
//  1. Locks the row against other blocks.
//  2. Checks that each queue is idle, and keeps its reaper's lock.
//  3. Moves its tickets into the past, so that a call at device scope gets no CID, and fails.
//  4. Writes the state of an idle queue into shared memory.
//
// To return the row, it writes that state into global memory, and unlocks.
#pragma once

#include "nvm/detail/scope.cuh"

namespace nvm {
namespace detail {

constexpr u32 kNoRow = ~0u;
constexpr u32 kTicketsInThePast = 1u << 30;

// Step 1. Returns the row's first queue, or kNoRow if the drive has stopped. The wait times out
// only if no row changes hands.
NVM_FN u32 lock_row(DriveView drive) {
    const DeviceScoped any = {{drive, 0}};
    Deadline deadline;
    for (u32 since = now_ticks(), known_changes = 0; !any.stopped(); deadline.back_off()) {
        u32 changes = 0;
        NVM_NO_UNROLL
        for (u32 i = 0; i < count_rows(drive); ++i) {
            const u32 row = (block_index() + i) % count_rows(drive) * count_members(drive);
            const u64 lock = DeviceScoped{{drive, row}}.block_lock();
            const u32 count = load32(lock);
            if (count % 2 == 0 && compare_swap32(lock, count, count + 1) == count) {
                // Acquires the state that the row's last holder left.
                fence();
                return row;
            }
            changes += count;
        }
        if (changes != known_changes) since = now_ticks();
        known_changes = changes;
        if (deadline.expired(drive, since)) any.report_and_stop(NVM_NO_QUEUE, kNoCid);
    }
    return kNoRow;
}

// Steps 2 and 3. Returns whether the queue was idle.
NVM_FN bool seize(DeviceScoped queue, Group group) {
    const u64 reaper = group.shfl_leader(group.is_leader() ? fetch_or64(queue.reaper(), 1) : 0);
    const u32 head = static_cast<u32>(reaper >> 1);
    bool is_busy = reaper & 1 || static_cast<u32>(load64(queue.doorbell_shadow())) != head;
    if (group.is_leader())
        is_busy |= compare_swap32(queue.tickets(), head, head - kTicketsInThePast) != head;
    // A reaper has finished with a command only when it has handed the CID on.
    for (u32 i = group.rank(); i < queue.cids(); i += group.size())
        is_busy |= load64(queue.free_cid(head + i)) >> 32 != head + i;
    // Acquires those reapers' last use of the CIDs.
    fence();
    if (!group.ballot(is_busy)) return true;
    if (group.is_leader()) queue.report_and_stop(NVM_QUEUE_BUSY, kNoCid);
    return false;
}

// Writes the state of an idle queue, but for its tickets. The first `cids` tickets have their CIDs.
template <class ScopedQueue>
NVM_FN void write_idle_state(ScopedQueue queue, Group group, u64 reaper, u64 doorbell_shadow,
                             u32 cids) {
    const u32 head = static_cast<u32>(reaper >> 1);
    NVM_NO_UNROLL
    for (u32 i = group.rank(); i < queue.slots(); i += group.size()) {
        // The other slots name a ticket that is past.
        const u32 ticket = head + i - (i < cids ? 0 : queue.slots());
        store64(queue.free_cid(ticket), u64{ticket} << 32 | i);
    }
    // No ticket from `head` on is marked. In the head's own word, the earlier tickets are.
    NVM_NO_UNROLL
    for (u32 i = 32 * group.rank(); i < queue.mark_bits(); i += 32 * group.size()) {
        const u32 base = (head & ~31u) + i;
        const u32 marked = i == 0 ? (1u << head % 32) - 1 : 0;
        store32(queue.marks(base), base & queue.mark_bits() ? ~marked : marked);
    }
    if (!group.is_leader()) return;
    store64(queue.doorbell_shadow(), doorbell_shadow);
    store64(queue.reaper(), reaper);
}

// All steps. A block that gets no row has stopped the drive. Its queues then have no CID and a
// reaper's lock that is taken, so its requests touch no ring and find the stop flag.
NVM_FN void take_row(DriveView drive, BlockState& shared, Group group) {
    const u32 locked = group.shfl_leader(group.is_leader() ? lock_row(drive) : 0);
    // What the leader has acquired must hold for all lanes.
    group.sync();
    const BlockScoped row = {{drive, locked == kNoRow ? 0 : locked}, &shared};
    bool is_taken = locked != kNoRow;
    NVM_NO_UNROLL
    for (u32 member = 0; is_taken && member < count_members(drive); ++member)
        is_taken = seize(DeviceScoped{row.of_member(member)}, group);
    NVM_NO_UNROLL
    for (u32 member = 0; member < count_members(drive); ++member) {
        const BlockScoped queue = row.of_member(member);
        const u64 reaper = is_taken ? load64(DeviceScoped{queue}.reaper()) & ~1ull : 1;
        const u64 doorbell_shadow = load64(DeviceScoped{queue}.doorbell_shadow());
        write_idle_state(queue, group, reaper, doorbell_shadow, is_taken ? queue.cids() : 0);
        if (group.is_leader()) store32(queue.tickets(), static_cast<u32>(reaper >> 1));
        NVM_NO_UNROLL
        for (u32 cid = group.rank(); cid < queue.cids(); cid += group.size())
            store64(queue.requester(cid), 0);
    }
    if (!group.is_leader()) return;
    store32(shared_word(&shared.row), row.index);
    store32(shared_word(&shared.is_taken), is_taken);
    store32(shared_word(&shared.threads), block_threads());
}

// A queue that still has commands in flight stays locked, and stops the drive.
NVM_FN void return_row(BlockScoped row, Group group) {
    NVM_NO_UNROLL
    for (u32 member = 0; member < count_members(row.drive); ++member) {
        const BlockScoped queue = row.of_member(member);
        const DeviceScoped global = {queue};
        const u64 reaper = load64(queue.reaper());
        const u32 head = static_cast<u32>(reaper >> 1);
        if (load32(queue.tickets()) != head) {
            if (group.is_leader() && !queue.stopped())
                queue.report_and_stop(NVM_QUEUE_BUSY, kNoCid);
            return;
        }
        write_idle_state(global, group, reaper, load64(queue.doorbell_shadow()), global.cids());
        // The leader's fence must cover every lane's stores.
        group.sync();
        if (group.is_leader()) {
            // Releases the state, and all that the block did with the queue, to its next users.
            fence();
            store32(global.tickets(), head);
        }
    }
    if (group.is_leader()) fetch_add32(DeviceScoped{row}.block_lock(), 1);
}

}  // namespace detail
}  // namespace nvm
