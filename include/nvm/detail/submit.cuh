// SPDX-License-Identifier: BSD-2-Clause
// Submission. Lanes that arrive together:
//
//  1. Take consecutive tickets with one atomic. A ticket reserves a CID and an SQ slot.
//  2. Wait for their CIDs, reaping meanwhile. A CID brings its PRP list and its bounce space, and
//     proves that the slot is free, because there are fewer CIDs than slots.
//  3. Write their SQEs.
//  4. Ring the SQ doorbell, in ticket order: see publish.cuh.
//
// Nothing gives up between 1 and 4 without stopping the drive, so the SQ never has a hole.
#pragma once

#include "nvm/detail/extents.cuh"
#include "nvm/detail/publish.cuh"

namespace nvm {
namespace detail {

// Polls after which a group goes ahead with the CIDs it has, rather than wait for a slow command's.
constexpr u32 kPollsForWholeGroup = 4;

// Step 2. Returns the leading lanes of `waiting` that have their CID, or none if the drive
// stopped.
template <class ScopedQueue>
NVM_FN u32 await_cids(ScopedQueue queue, Group group, u32 waiting, u32 first, u32 opcode,
                      u32& cid) {
    Deadline deadline;
    u32 head = 0;
    bool had_some = false;
    u32 since = 0;
    for (;;) {
        const u32 ticket = first + rank_in(waiting);
        // Acquires the reaper's last use of the CID's record, list and bounce space.
        const u64 word = waiting & lane_bit() ? acquire64(queue.free_cid(ticket)) : 0;
        const u32 ready = leading_run(waiting, group.ballot(word >> 32 == ticket));
        if (ready && !had_some) deadline = {};
        had_some = ready;
        if (ready == waiting || (ready && deadline.polls >= kPollsForWholeGroup)) {
            cid = static_cast<u32>(word);
            return ready;
        }

        const Reaped reaped = reap(queue, group, first - queue.cids(), false);
        if (reaped.lanes || reaped.head != head || !since) {
            head = reaped.head;
            since = timeout_start(queue.drive, opcode);
        }
        if (deadline.expired(queue.drive, since) && group.is_leader()) {
            queue.report_and_stop(NVM_STALLED, kNoCid);
        }
        // Only a queue that a block has taken gives tickets that are past: see handover.cuh.
        if (!ScopedQueue::kIsBlock && precedes(first, reaped.head) && group.is_leader()) {
            queue.report_and_stop(NVM_QUEUE_BUSY, kNoCid);
        }
        if (group.ballot(queue.stopped())) return 0;
        // With some CIDs in hand, even a useful poll must count towards going ahead.
        if (!reaped.lanes || ready) deadline.back_off(reaped.ahead_of(first - queue.cids()));
    }
}

// Fills bounce space before its command is published.
NVM_FN void stage(Queue queue, Group group, bool mine, u32 cid, const Transfer& transfer) {
    const DriveView drive = queue.drive;
    const u64 bounce = drive.bounce().data() + queue.bounce_offset(cid);
    if (mine && transfer.opcode == kRead && queue.has(NVM_FLAG_POISON)) {
        store_chunk(bounce, {~0ull, ~0ull});
    }
    // A group's lanes have one opcode, so a kernel that only reads has no code for this.
    if (transfer.opcode != kWrite) return;
    copy_each(group, bounce, transfer.buffer.data() + transfer.offset,
              mine ? next_bytes(drive, transfer) : 0);
}

// Submits the command at block `done` of each lane in `waiting`, and leaves `first` after their
// tickets. Returns false if the drive stopped. `Work` is a Transfer or a Passthrough.
template <class ScopedQueue, class Work>
NVM_FN bool submit_round(ScopedQueue queue, Group group, u32 waiting, const Work& transfer,
                         u32 done, u64 completion, u32& first) {
    first = group.is_leader() ? fetch_add32(queue.tickets(), count_ones(waiting)) : 0;
    // Loading the stop flag is a trip to L2, which should overlap another. At device scope that is
    // the atomic above. At block scope the flag is tested later, after the page table's load.
    const u32 stopped = queue.stopped();
    if (!ScopedQueue::kIsBlock && group.ballot(stopped)) return false;
    first = group.shfl_leader(first);
    while (waiting) {
        u32 cid = 0;
        const u32 ready = await_cids(queue, group, waiting, first, transfer.opcode, cid);
        if (!ready) return false;
        const bool mine = ready & lane_bit();
        if (queue.has(NVM_FLAG_STAGED))
            stage(queue, group, mine, cid, transfer.after(queue.drive, done));
        if (mine) write_record(queue, cid, completion, transfer.after(queue.drive, done));
        // Loaded here so that its latency overlaps that of the page table.
        const u64 doorbell_shadow = group.is_leader() ? load64(queue.doorbell_shadow()) : 0;
        if (mine) write_sqe(queue, first + rank_in(ready), cid, transfer, done);
        if (ScopedQueue::kIsBlock && group.ballot(stopped)) return false;
        if (!publish(queue, group, first, first + count_ones(ready), doorbell_shadow)) return false;
        first += count_ones(ready);
        waiting &= ~ready;
    }
    return true;
}

// Submits the transfer of each lane that has `more`, split at the largest command and at the ends
// of units.
template <class ScopedQueue>
NVM_FN void submit_blocks(ScopedQueue row, Group group, bool more, const Transfer& transfer,
                          u64 completion, u32& end) {
    const DriveView drive = row.drive;
    for (u32 waiting, done = 0; (waiting = group.ballot(more)) != 0;) {
        const bool flushes = transfer.opcode == kFlush;
        u32 member = 0;
        if (is_striped(drive)) {
            // A round serves one member: the first waiting lane's, with every lane that shares it.
            const u32 own = flushes ? done : locate(drive, transfer.lba + done).member;
            member = group.shfl(lowest_one(waiting), own);
            waiting = group.ballot(more && own == member);
        }
        const u32 earlier = end;
        if (!submit_round(row.of_member(member), group, waiting, transfer, done, completion, end))
            return;
        if (!has_units(drive)) {
            more = more && transfer.blocks - done > 1u << drive.command_shift();
            done += 1u << drive.command_shift();
        } else if (waiting & lane_bit()) {
            done += flushes ? 1 : next_blocks(drive, transfer.after(drive, done));
            more = done < (flushes ? drive.members() : transfer.blocks);
        } else {
            end = earlier;
        }
    }
}

// The same for a file on the direct path, split at the ends of its extents.
template <class ScopedQueue>
NVM_FN void submit_runs(ScopedQueue queue, Group group, bool more, const Transfer& transfer,
                        u64 completion, u32& end) {
    queue.absent |= NVM_FLAG_STAGED;
    for (u32 done = 0; group.ballot(more);) {
        Run run = {};
        const u32 waiting =
            begin_runs(queue, group, more, transfer.after(queue.drive, done), completion, run);
        // After `done` blocks, what is left of this is the run.
        const Transfer sent = {transfer.opcode, done + run.blocks, run.lba - done, transfer.offset,
                               transfer.buffer};
        if (!submit_round(queue, group, waiting, sent, done, completion, end)) return;
        done += run.blocks;
        more = more && done < transfer.blocks;
    }
}

// Submits the transfer of each lane that `is_valid`; the others only help. Returns the last ticket
// of the round that had this lane's last command. If the drive stops, the completion keeps a count
// above zero, and the wait finds the stop flag.
template <class ScopedQueue>
NVM_FN u32 submit(ScopedQueue queue, Group group, bool is_valid, const Transfer& transfer,
                  u64 completion) {
    const DriveView drive = queue.drive;
    if (is_valid) {
        const u32 commands = is_mapped(drive) ? 1 : count_commands(drive, transfer);
        store64(queue.state_of(completion), kInUse | commands);
        if (queue.is_timed(completion)) store64(NVM_AT(completion, nvm_completion, finished), 0);
    }
    u32 end = 0;
    if (is_mapped(drive)) {
        submit_runs(queue, group, is_valid, transfer, completion, end);
    } else {
        submit_blocks(queue, group, is_valid, transfer, completion, end);
    }
    return end - 1;
}

}  // namespace detail
}  // namespace nvm
