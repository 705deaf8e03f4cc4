// SPDX-License-Identifier: BSD-2-Clause
// Submission. Lanes that arrive together:
//
//  1. Take consecutive tickets with one atomic. A ticket is a place in line, for an id and a slot.
//  2. Wait for their ids, reaping meanwhile. An id brings its PRP list and its bounce space. It
//  also
//     proves that the slot is free, because there are fewer ids than slots.
//  3. Write their entries, and fence.
//  4. Wait until the earlier tickets are published, ring one doorbell, and let the next group go.
//
// Nothing gives up between 1 and 4 without stopping the drive, so the line never has a hole.
#pragma once

#include "nvm/detail/command.cuh"
#include "nvm/detail/reap.cuh"

namespace nvm {
namespace detail {

// Polls after which a group goes ahead with the ids it has, rather than wait for a slow command's.
constexpr u32 kPollsForWholeGroup = 4;

// Step 2. Returns the leading members of `waiting` that have their id, or none if the drive
// stopped.
NVM_FN u32 await_ids(Queue queue, Group group, u32 waiting, u32 ticket, u32& id) {
    Patience patience;
    u32 head = 0;
    u64 since = 0;
    for (;;) {
        // Acquires the reaper's last use of the id's record, list and bounce space.
        const u64 word = waiting & lane_bit() ? acquire64(queue.free_id(ticket)) : 0;
        id = static_cast<u32>(word);
        const u32 ready = leading_run(waiting, group.where(word >> 32 == ticket));
        if (ready == waiting || (ready && patience.polls >= kPollsForWholeGroup)) return ready;

        const Reaped reaped = reap(queue, group);
        if (reaped.lanes || reaped.head != head || !since) {
            head = reaped.head;
            since = now_ns();
        }
        if (patience.expired(queue.drive, since) && group.leads()) {
            queue.report_and_stop(NVM_STALLED, kNoId);
        }
        if (group.where(queue.stopped())) return 0;
        // With some ids in hand, even a useful poll must count towards going ahead.
        if (!reaped.lanes || ready) patience.rest();
    }
}

// Fills bounce space before its command is published.
NVM_FN void stage(Queue queue, Group group, bool mine, u32 id, const Transfer& transfer) {
    const nvm_drive& drive = queue.drive;
    const u64 bounce = drive.bounce.data + queue.bounce_offset(id);
    if (mine && transfer.opcode == kRead && queue.has(NVM_FLAG_POISON)) {
        store_chunk(bounce, {~0ull, ~0ull});
    }
    copy_each(group, mine && transfer.opcode == kWrite, bounce,
              transfer.buffer.data + transfer.offset,
              next_blocks(drive, transfer) << drive.block_shift);
}

// Step 4, by one lane. The wait needs no deadline: the group ahead has one, or is running.
NVM_FN bool publish(Queue queue, u32 first, u32 count) {
    // Acquiring the turn puts our doorbell value after that group's.
    for (u32 ahead; (ahead = first - acquire32(queue.published())) != 0;) {
        if (queue.stopped()) return false;
        nap(ahead < 4096 ? ahead * 4 : 16384);
    }
    queue.ring_sq(first, first + count);
    store32(queue.published(), first + count);
    return true;
}

// Submits the next command of each member in `waiting`. Returns false if the drive stopped.
NVM_FN bool submit_round(Queue queue, Group group, u32 waiting, const Transfer& transfer,
                         u64 completion) {
    u32 first = group.leads() ? fetch_add32(queue.tickets(), count_ones(waiting)) : 0;
    if (group.where(queue.stopped())) return false;
    first = group.from_leader(first);
    while (waiting) {
        const u32 ticket = first + rank_in(waiting);
        u32 id;
        const u32 ready = await_ids(queue, group, waiting, ticket, id);
        if (!ready) return false;
        const bool mine = ready & lane_bit();
        if (queue.has(NVM_FLAG_STAGED)) stage(queue, group, mine, id, transfer);
        if (mine) write_command(queue, ticket, id, transfer, completion);
        // Entries, PRP lists and data must be where the drive reads them before the doorbell is,
        fence_system();
        // for every member.
        group.sync();
        if (group.where(group.leads() && !publish(queue, first, count_ones(ready)))) return false;
        first += count_ones(ready);
        waiting &= ~ready;
    }
    return true;
}

// Submits every member's transfer, split into commands. A member that was refused, and says so in
// `status`, only helps. Returns NVM_OK if the completion will tell the result.
NVM_FN u32 submit(Queue queue, Group group, Transfer transfer, u64 completion, u32 status) {
    const nvm_drive& drive = queue.drive;
    if (!status) status = check(drive, transfer);
    if (status) {
        queue.report(status, kNoId, transfer.opcode, transfer.block);
    } else {
        store64(completion, kInUse | count_commands(drive, transfer.blocks));
    }
    bool more = !status;
    for (u32 waiting; (waiting = group.where(more)) != 0;) {
        if (!submit_round(queue, group, waiting, transfer, completion)) {
            // Another member may have seen the flag first.
            group.sync();
            return more ? queue.stopped() : status;
        }
        const u32 blocks = next_blocks(drive, transfer);
        transfer.block += blocks;
        transfer.offset += blocks << drive.block_shift;
        transfer.blocks -= blocks;
        more = more && transfer.blocks;
    }
    return status;
}

}  // namespace detail
}  // namespace nvm
