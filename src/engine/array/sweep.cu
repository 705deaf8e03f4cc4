// SPDX-License-Identifier: BSD-2-Clause
// Sweeps an array's cache for the host, which learns of failures from the queues.
#include "nvm/array.cuh"
#include "sweep.h"

NVM_KERNEL(nvm_cache_sweep, nvm_sweep_params, params) {
    using namespace nvm::detail;
    if (thread_index() >= params.threads) return;
    if (params.op == NVM_SWEEP_FLUSH) {
        if (!thread_index()) nvm::flush(params.array.drive);
        return;
    }
    const Cache cache = {params.array};
    const u32 first = params.first_slot + thread_index();
    sweep(cache, {~0u}, first, params.end_slot, params.threads, params.op == NVM_SWEEP_WRITE_BACK,
          params.order);
    if (params.op != NVM_SWEEP_DISCARD) return;
    // No other kernel is using the array, and this thread has drained these very slots.
    for (u32 slot = first; slot < params.end_slot; slot += params.threads) {
        if (load32(cache.state(slot))) continue;
        store64(cache.tag(slot), load64(cache.tag(slot)) & ~(kValid | kUsed));
    }
}
