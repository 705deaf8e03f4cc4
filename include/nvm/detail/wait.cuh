// SPDX-License-Identifier: BSD-2-Clause
// Waiting for a request, and the blocking calls that are built on it.
#pragma once

#include "nvm/detail/submit.cuh"

namespace nvm {

class BlockQueue;

namespace detail {

struct Pending {
    u64 completion = 0;  // 0 once the request has ended
    u32 issued = 0;      // the tick from which its timeout counts
    MemberRange members = {0};
    // Its group's last ticket while it runs, and its status once it has ended. Sharing a word
    // saves every kernel a register.
    u32 ticket_or_status = NVM_OK;
};

// A warp keeps to one row of queues, one per member, so that its lanes can share tickets and
// doorbells. Returns the row's first queue.
NVM_FN DeviceScoped own_queue(const nvm_drive& descriptor) {
    const DriveView drive = descriptor;
    return {{drive, warp_index() % count_rows(drive) * count_members(drive)}};
}

// The first queue of the row that a block has taken.
NVM_FN BlockScoped own_queue(const BlockQueue& queue);

// The lanes that are here for the same row of queues and the same opcode.
template <class ScopedQueue>
NVM_FN Group submitters(Site site, ScopedQueue queue, const Transfer& transfer) {
    return Group::labeled_partition(site, queue.key() + transfer.opcode);
}

// With no `completion`, the request is refused with the status that `lack()` gives.
template <class ScopedQueue, class Lack>
NVM_FN Pending start(ScopedQueue queue, Group group, const Transfer& transfer, u64 completion,
                     Lack lack) {
    // A lane that is refused asks again afterwards, which saves every kernel a register.
    const auto refusal = [&] {
        return completion ? check(queue.drive, transfer.after(queue.drive, 0)) : lack();
    };
    const u32 status = refusal();
    if (status) queue.report(status, kNoCid, transfer.opcode, transfer.lba);
    const u32 ticket = submit(queue, group, !status, transfer, completion);
    return {status ? 0 : completion, timeout_start(queue.drive, transfer.opcode),
            is_striped(queue.drive) ? member_range_of(queue, transfer.lba, transfer.blocks)
                                    : MemberRange{queue.index},
            status ? refusal() : ticket};
}

template <class ScopedQueue>
NVM_FN Pending start(ScopedQueue queue, const Transfer& transfer, nvm_completion* completion) {
    return start(queue, submitters(Site::kSubmit, queue, transfer), transfer,
                 is_global(completion) ? reinterpret_cast<u64>(completion) : 0,
                 [] { return u32{NVM_BAD_COMPLETION}; });
}

// Stops the drive, naming a command that still holds up the request.
template <class ScopedQueue>
NVM_FN void time_out(ScopedQueue row, u64 completion) {
    NVM_NO_UNROLL
    for (u32 at = 0; at < row.cids() * count_members(row.drive); ++at) {
        const ScopedQueue queue = row.of_member(kCompiledOut ? 0 : at / row.cids());
        const u32 cid = kCompiledOut ? at : at % row.cids();
        if (load64(queue.requester(cid)) != completion) continue;
        queue.report_command(NVM_TIMEOUT, cid);
        return queue.stop(NVM_TIMEOUT);
    }
    // A reaper has the last command in hand, and will finish it or stop the drive.
}

// Ends the request if it has completed, or never will.
template <class ScopedQueue>
NVM_FN void poll(ScopedQueue queue, Pending& request, Deadline& deadline) {
    // At block scope the stop flag is the one trip to L2, which a request that has ended is spared.
    u32 stopped = ScopedQueue::kIsBlock ? 0 : queue.stopped();
    // Acquires the data, which the reaper released.
    const u64 state = acquire64(queue.state_of(request.completion));
    const u32 commands = static_cast<u32>(state);
    if (ScopedQueue::kIsBlock && commands) stopped = queue.stopped();
    if (!commands || stopped) {
        request.ticket_or_status = commands ? stopped : static_cast<u32>((state & ~kInUse) >> 32);
        request.completion = 0;
        deadline.cancel_grace();
    } else if (deadline.expired(queue.drive, request.issued)) {
        time_out(queue, request.completion);
    }
}

// Reaps until every lane's request has ended. With `once` it makes one attempt, unless a request
// is late: that one must be settled, or a loop around test() would never end.
template <class ScopedQueue>
NVM_FN void await(ScopedQueue queue, Group group, Pending& request, bool once) {
    Deadline deadline;
    for (bool tried = false;; tried = true) {
        if (request.completion) poll(queue, request, deadline);
        const bool stay = request.completion && !(once && tried && !deadline.is_late());
        const u32 staying = group.ballot(stay);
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
                if (!group.ballot(stay && request.members.includes(queue.drive, member))) continue;
                knowing = group.ballot(stay && request.members.last() == member);
            }
            due = group.shfl(lowest_one(knowing ? knowing : staying), request.ticket_or_status);
            // A stripe never lingers on one member's CQ, which would delay the others.
            reaped = reap(queue.of_member(member), group, due, !once && !striped);
            const u32 before = knowing ? reaped.ahead_of(due) : 0;
            ahead = before < ahead ? before : ahead;
            took |= reaped.lanes;
        }
        if (!took && !(once && !deadline.is_late()))
            deadline.back_off(striped ? ahead : reaped.ahead_of(due));
    }
}

// `queue` is any of the drive's at that scope. The request knows its own.
template <class ScopedQueue>
NVM_FN void await(ScopedQueue queue, Pending& request, bool once) {
    queue.index = request.members.row();
    await(queue, Group::labeled_partition(once ? Site::kTest : Site::kWait, queue.key()), request,
          once);
}

template <class ScopedQueue>
NVM_FN u32 run_blocking(ScopedQueue queue, Group group, const Transfer& transfer) {
    const u64 completion = queue.borrow_completion();
    Pending request = start(queue, group, transfer, completion, [&] { return queue.stopped(); });
    await(queue, group, request, false);
    // After a stop, a reaper may yet write to the cell.
    if (completion && (request.ticket_or_status & 0xff) < NVM_TIMEOUT)
        store64(queue.state_of(completion), 0);
    return request.ticket_or_status;
}

template <class ScopedQueue>
NVM_FN u32 run_blocking(ScopedQueue queue, const Transfer& transfer) {
    const Group group = submitters(Site::kBlocking, queue, transfer);
    // At block scope, most of a call's own time goes to its instructions. So a whole warp and a
    // lone lane each get a copy of the code, whose collectives need no check of their mask. With
    // every path compiled in, three copies would take a GPU's compiler too long. The CPU simulator
    // always has them, so that its tests cover them.
    if constexpr (ScopedQueue::kIsBlock && (kCompiledOut != 0 || kIsSimulator)) {
        if (group.lanes == ~0u) return run_blocking(queue, Group{~0u}, transfer);
        if (group.lanes == lane_bit())
            return run_blocking(queue, Group{group.lanes, true}, transfer);
    }
    return run_blocking(queue, group, transfer);
}

}  // namespace detail
}  // namespace nvm
