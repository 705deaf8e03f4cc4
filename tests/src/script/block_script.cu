// SPDX-License-Identifier: BSD-2-Clause
// Scripts on a queue for each block.
#include "script.cuh"

NVM_KERNEL(nvm_block_script, script_params, params) {
    NVM_SHARED(nvm::BlockQueue::Storage, storage);
    const nvm::BlockQueue queue(params.drive, storage);
    script::follow(params, queue);
}
