// SPDX-License-Identifier: BSD-2-Clause
// Waiting for a request, and the blocking calls that are built on it.
#pragma once

#include "nvm/detail/submit.cuh"

namespace nvm {
namespace detail {

struct Pending {
    u64 completion = 0;  // 0 once the request has ended
    u32 issued = 0;      // the time of its last doorbell
    Reach reach = {0};
    // Its group's last ticket while it runs, and its status once it has ended. Sharing a word
    // saves every kernel a register.
    u32 ticket_or_status = NVM_OK;
};

// A warp keeps to one queue of each drive, so that its lanes can share tickets and doorbells. This
// is the first of that row.
NVM_FN Queue own_queue(const nvm_drive& drive) {
    return {drive, warp_index() % (kCompiledOut ? drive.queues : drive.member_queues) *
                       count_members(drive)};
}

NVM_FN Pending start(Queue queue, Group group, const Transfer& transfer, u64 completion,
                     u32 refusal) {
    Pending request;
    u32 end = 0;
    const u32 status = submit(queue, group, transfer, completion, refusal, end);
    request.reach = is_striped(queue.drive) ? reach_of(queue, transfer.block, transfer.blocks)
                                            : Reach{queue.index};
    request.ticket_or_status = status ? status : end - 1;
    request.completion = status ? 0 : completion;
    request.issued = now_ticks();
    return request;
}

NVM_FN Pending start(const nvm_drive& drive, const Transfer& transfer, nvm_completion* completion) {
    const Queue queue = own_queue(drive);
    return start(queue, Group::gather(Site::kSubmit, queue.state()), transfer,
                 reinterpret_cast<u64>(completion),
                 is_global(completion) ? NVM_OK : NVM_BAD_COMPLETION);
}

// Stops the drive, naming a command that still holds up the request. The records of a row's
// queues follow each other, so the host finds the queue from an id that is too large.
NVM_FN void time_out(Queue queue, u64 completion) {
    const nvm_drive& drive = queue.drive;
    u32 id = 0;
    NVM_NO_UNROLL
    while (id < drive.ids * count_members(drive) && load64(queue.record(id)) != completion) ++id;
    if (id < drive.ids * count_members(drive)) {
        queue.report_command(NVM_TIMEOUT, id);
        queue.stop(NVM_TIMEOUT);
    }
    // Otherwise a reaper has the last command in hand, and will finish it or stop the drive.
}

// Ends the request if it has completed, or never will.
NVM_FN void look(Queue queue, Pending& request, Patience& patience) {
    const u32 stopped = queue.stopped();
    // Acquires the data, which the reaper released.
    const u64 state = acquire64(request.completion);
    const u32 commands = static_cast<u32>(state);
    if (!commands || stopped) {
        request.ticket_or_status = commands ? stopped : static_cast<u32>((state & ~kInUse) >> 32);
        request.completion = 0;
        patience.forgive();
    } else if (patience.expired(queue.drive, request.issued)) {
        time_out(queue, request.completion);
    }
}

// Reaps until every member's request has ended. With `once` it makes one attempt, unless a request
// is late: that one must be settled, or a loop around test() would never end.
NVM_FN void await(Queue queue, Group group, Pending& request, bool once) {
    Patience patience;
    for (bool tried = false;; tried = true) {
        if (request.completion) look(queue, request, patience);
        const bool stay = request.completion && !(once && tried && !patience.is_late());
        const u32 staying = group.where(stay);
        if (!staying) return;
        // One attempt covers every drive that is waited for, so the grace suits a stripe too.
        const bool striped = is_striped(queue.drive);
        Reaped reaped = {0, 0};
        u32 due = 0;
        u32 took = 0;
        u32 ahead = ~0u;
        NVM_NO_UNROLL
        for (u32 member = 0; member < count_members(queue.drive); ++member) {
            // A lane knows its ticket only on the drive that has its last command.
            u32 knowing = staying;
            if (striped) {
                if (!group.where(stay && request.reach.includes(queue.drive, member))) continue;
                knowing = group.where(stay && request.reach.last() == member);
            }
            due = group.from(lowest_one(knowing ? knowing : staying), request.ticket_or_status);
            // To linger at one drive would be to neglect the others.
            reaped = reap({queue.drive, queue.index + member}, group, due, !once && !striped);
            const u32 before = knowing ? reaped.ahead_of(due) : 0;
            ahead = before < ahead ? before : ahead;
            took |= reaped.lanes;
        }
        if (!took && !(once && !patience.is_late()))
            patience.rest(striped ? ahead : reaped.ahead_of(due));
    }
}

NVM_FN void await(const nvm_drive& drive, Pending& request, bool once) {
    const Queue queue = {drive, request.reach.row()};
    await(queue, Group::gather(once ? Site::kTest : Site::kWait, queue.state()), request, once);
}

// Borrows a completion for a blocking call. There are more of them than threads that can run at
// once, and one is lost only when the drive has stopped; then this returns 0.
NVM_FN u64 borrow_cell(Queue queue) {
    // An odd number of warps a step visits every cell of this lane.
    for (u32 at = warp_index() * 32 + lane();; at += 32 * 4099) {
        const u64 cell = queue.drive.cells + (at & queue.drive.cell_mask) * sizeof(nvm_completion);
        if (!compare_swap64(cell, 0, kInUse)) return cell;
        if (queue.stopped()) return 0;
    }
}

NVM_FN u32 run_blocking(const nvm_drive& drive, const Transfer& transfer) {
    const Queue queue = own_queue(drive);
    const Group group = Group::gather(Site::kBlocking, queue.state());
    const u64 cell = borrow_cell(queue);
    Pending request = start(queue, group, transfer, cell, cell ? 0 : queue.stopped());
    await(queue, group, request, false);
    // After a stop, a reaper may yet write to the cell.
    if (cell && (request.ticket_or_status & 0xff) < NVM_TIMEOUT) store64(cell, 0);
    return request.ticket_or_status;
}

}  // namespace detail
}  // namespace nvm
