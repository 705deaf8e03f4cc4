// SPDX-License-Identifier: BSD-2-Clause
// Sweeps an array's cache for the host, which learns of failures from the queues.
#include "nvm/array.cuh"
#include "sweep.h"

NVM_KERNEL(nvm_cache_sweep, nvm_sweep_params, params) {
    using namespace nvm::detail;
    if (thread_index() >= params.threads) return;
    if (params.op != NVM_SWEEP_FLUSH) {
        sweep({params.array}, {~0u}, params.first_slot + thread_index(), params.end_slot,
              params.threads, params.op == NVM_SWEEP_WRITE_BACK, params.order);
    } else if (!thread_index()) {
        nvm::flush(params.array.drive);
    }
}
