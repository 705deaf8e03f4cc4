// SPDX-License-Identifier: BSD-2-Clause
// Goes through an array's cache for the host, which hears of failures from the queues.
#include "keeper.h"
#include "nvm/array.cuh"

NVM_KERNEL(nvm_array_keeper, nvm_keeper_params, params) {
    using namespace nvm::detail;
    if (thread_index() >= params.threads) return;
    if (params.chore != NVM_CHORE_FLUSH) {
        sweep({params.array}, {~0u}, params.first_slot + thread_index(), params.end_slot,
              params.threads, params.chore == NVM_CHORE_CLEAN);
    } else if (!thread_index()) {
        nvm::flush(params.array.drive);
    }
}
