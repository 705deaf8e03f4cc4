// SPDX-License-Identifier: BSD-2-Clause
// Submission. Lanes that arrive together:
//
//  1. Take consecutive tickets with one atomic. A ticket is a place in line, for an id and a slot.
//  2. Wait for their ids, reaping meanwhile. An id brings its PRP list and its bounce space, and
//     proves that the slot is free, because there are fewer ids than slots.
//  3. Write their entries.
//  4. Have the drive told of them, in ticket order: see publish.cuh.
//
// Nothing gives up between 1 and 4 without stopping the drive, so the line never has a hole.
#pragma once

#include "nvm/detail/command.cuh"
#include "nvm/detail/publish.cuh"
#include "nvm/detail/reap.cuh"

namespace nvm {
namespace detail {

// Polls after which a group goes ahead with the ids it has, rather than wait for a slow command's.
constexpr u32 kPollsForWholeGroup = 4;

// Step 2. Returns the leading members of `waiting` that have their id, or none if the drive
// stopped.
NVM_FN u32 await_ids(Queue queue, Group group, u32 waiting, u32 first, u32& id) {
    Patience patience;
    u32 head = 0;
    bool had_some = false;
    u32 since = 0;
    for (;;) {
        const u32 ticket = first + rank_in(waiting);
        // Acquires the reaper's last use of the id's record, list and bounce space.
        const u64 word = waiting & lane_bit() ? acquire64(queue.free_id(ticket)) : 0;
        const u32 ready = leading_run(waiting, group.where(word >> 32 == ticket));
        if (ready && !had_some) patience = {};
        had_some = ready;
        if (ready == waiting || (ready && patience.polls >= kPollsForWholeGroup)) {
            id = static_cast<u32>(word);
            return ready;
        }

        const Reaped reaped = reap(queue, group, first - queue.drive.ids, false);
        if (reaped.lanes || reaped.head != head || !since) {
            head = reaped.head;
            since = now_ticks();
        }
        if (patience.expired(queue.drive, since) && group.leads()) {
            queue.report_and_stop(NVM_STALLED, kNoId);
        }
        if (group.where(queue.stopped())) return 0;
        // With some ids in hand, even a useful poll must count towards going ahead.
        if (!reaped.lanes || ready) patience.rest(reaped.ahead_of(first - queue.drive.ids));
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

// Submits the command at block `done` of each member in `waiting`, and leaves `first` after their
// tickets. Returns false if the drive stopped.
NVM_FN bool submit_round(Queue queue, Group group, u32 waiting, const Transfer& transfer, u32 done,
                         u64 completion, u32& first) {
    first = group.leads() ? fetch_add32(queue.tickets(), count_ones(waiting)) : 0;
    if (group.where(queue.stopped())) return false;
    first = group.from_leader(first);
    while (waiting) {
        u32 id = 0;
        const u32 ready = await_ids(queue, group, waiting, first, id);
        if (!ready) return false;
        const bool mine = ready & lane_bit();
        if (queue.has(NVM_FLAG_STAGED))
            stage(queue, group, mine, id, transfer.after(queue.drive, done));
        // Loaded here so that its latency passes while the entries are built.
        const u64 told = group.leads() ? load64(queue.told()) : 0;
        if (mine)
            write_command(queue, first + rank_in(ready), id, transfer.after(queue.drive, done),
                          completion);
        if (!publish(queue, group, first, first + count_ones(ready), told)) return false;
        first += count_ones(ready);
        waiting &= ~ready;
    }
    return true;
}

// Submits every member's transfer, split into commands. A member that was refused, and says so in
// `status`, only helps. Returns NVM_OK if the completion will tell the result, and then `end`
// follows the last ticket of the round that had this member's last command.
NVM_FN u32 submit(Queue queue, Group group, const Transfer& transfer, u64 completion, u32 status,
                  u32& end) {
    const nvm_drive& drive = queue.drive;
    if (!status) status = check(drive, transfer.after(drive, 0));
    if (status) {
        queue.report(status, kNoId, transfer.opcode, transfer.block);
    } else {
        store64(completion, kInUse | count_commands(drive, transfer));
        if (!kCompiledOut) store64(NVM_AT(completion, nvm_completion, finished), 0);
    }
    bool more = !status;
    for (u32 waiting, done = 0; (waiting = group.where(more)) != 0;) {
        const bool flushes = transfer.opcode == kFlush;
        Queue target = queue;
        if (is_striped(drive)) {
            // A round is for one drive: that of the first lane, with all who are bound there too.
            const u32 own = flushes ? done : locate(drive, transfer.block + done).member;
            const u32 chosen = group.from(lowest_one(waiting), own);
            waiting = group.where(more && own == chosen);
            target.index += chosen;
        }
        const u32 earlier = end;
        if (!submit_round(target, group, waiting, transfer, done, completion, end)) {
            // Another member may have seen the flag first.
            group.sync();
            return more ? target.stopped() : status;
        }
        if (!is_striped(drive)) {
            more = more && transfer.blocks - done > 1u << drive.command_shift;
            done += 1u << drive.command_shift;
        } else if (waiting & lane_bit()) {
            done += flushes ? 1 : next_blocks(drive, transfer.after(drive, done));
            more = done < (flushes ? drive.members : transfer.blocks);
        } else {
            end = earlier;
        }
    }
    return status;
}

}  // namespace detail
}  // namespace nvm
