// SPDX-License-Identifier: BSD-2-Clause
// The ordering read, for GPUs that may show a kernel a completion before the data it announces.
//
// PCIe does not let a read pass earlier writes. So once the drive has fetched a command from GPU
// memory, all that it wrote there before has landed. Each drive has one extra queue for that
// purpose; the host has filled its ring with one-block reads, and one of them is in flight at a
// time.
#pragma once

#include "nvm/detail/scope.cuh"

namespace nvm {
namespace detail {

// Every reaper on the GPU may be polling one word, and quicker polls would slow the issuer down.
constexpr u32 kOrderingPollNs = 2000;

// Issues ordering read number `number` and waits for it. Its status does not matter: the fetch
// does.
NVM_FN bool issue_ordering_read(Queue queue, DeviceScoped ordering, u32 number) {
    // Its first fence puts the completions that we have seen before the doorbell. The CQ doorbell
    // for the last read shares that fence.
    ring_doorbells(ordering, u64{number - 1} << 32 | number, number + 1, number);
    const u32 issued = now_ticks();
    for (Deadline deadline; !ordering.is_new(ordering.load_cqe(number), number);) {
        if (deadline.expired(queue.drive, issued)) {
            ordering.report(NVM_TIMEOUT, 0, kRead, 0);
            ordering.stop(NVM_TIMEOUT);
        }
        if (queue.stopped()) return false;
        deadline.back_off();
    }
    // Releases the data that the read has pushed through, to all who wait for it.
    fence();
    store64(ordering.doorbell_shadow(), u64{number + 1} << 32 | (number + 1));
    return true;
}

// Returns true once a command that was issued after this call began has completed, or false if the
// drive stops. Threads that wait at the same time share one.
NVM_FN bool order_peer_writes(Queue queue) {
    const DeviceScoped ordering = {{queue.drive, queue.drive.queues() + queue.member()}};
    const u32 wanted = load32(ordering.tickets());
    for (; !queue.stopped(); sleep_ns(kOrderingPollNs)) {
        // Acquires what the issuer saw.
        const u32 finished = static_cast<u32>(acquire64(ordering.doorbell_shadow()) >> 32);
        if (precedes(wanted, finished)) return true;
        if (finished == wanted &&
            compare_swap32(ordering.tickets(), wanted, wanted + 1) == wanted) {
            return issue_ordering_read(queue, ordering, wanted);
        }
    }
    return false;
}

}  // namespace detail
}  // namespace nvm
