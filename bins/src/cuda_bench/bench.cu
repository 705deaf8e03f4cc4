// SPDX-License-Identifier: BSD-2-Clause
// nvm-cuda-bench's kernel, on queues that all threads share.
#include "bench.cuh"

NVM_KERNEL(nvm_cuda_bench, bench_params, params) { bench::run(params, params.drive); }
