// SPDX-License-Identifier: BSD-2-Clause
// nvm-cuda-bench's kernel, on a queue for each block.
#include "bench.cuh"

NVM_KERNEL(nvm_cuda_block_bench, bench_params, params) {
    NVM_SHARED(nvm::BlockQueue::Storage, storage);
    const nvm::BlockQueue queue(params.drive, storage);
    bench::run(params, queue);
}
