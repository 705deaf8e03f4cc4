// SPDX-License-Identifier: BSD-2-Clause
// Announces the one command that the host has put on a new queue, with the store that queues use.
#include "nvm/device.cuh"
#include "ring.h"

NVM_KERNEL(nvm_ring, nvm_ring_params, params) {
    if (nvm::detail::thread_index() != 0) return;
    nvm_u32 shadow = 0;
    // The host's entry must be where the drive reads it before the doorbell is.
    nvm::detail::fence_system();
    nvm::detail::ring(params.doorbell, 1, reinterpret_cast<nvm_u64>(&shadow), 0);
}
