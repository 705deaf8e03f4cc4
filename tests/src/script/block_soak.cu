// SPDX-License-Identifier: BSD-2-Clause
// The soak on a queue for each block.
#include "soak.cuh"

NVM_KERNEL(nvm_block_soak, soak_params, p) {
    NVM_SHARED(nvm::BlockQueue::Storage, storage);
    const nvm::BlockQueue queue(p.drive, storage);
    soak::run(p, queue);
}
