// SPDX-License-Identifier: BSD-2-Clause
// The plain read kernel, with a queue for each block.
#include "load.cuh"

NVM_KERNEL(nvm_load_block_reader, load_params, p) {
    NVM_SHARED(nvm::BlockQueue::Storage, storage);
    const nvm::BlockQueue queue(p.drive, storage);
    load::read_chunks(p, queue);
}
