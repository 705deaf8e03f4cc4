// SPDX-License-Identifier: BSD-2-Clause
// Adds up an array by indexing it, 16 bytes to a lane at a time.
#include "scan.cuh"

#ifdef BOUNDED
extern "C" __global__ void __launch_bounds__(256, 6) nvm_scan_items(scan_params);
#endif

NVM_KERNEL(nvm_scan_items, scan_params, p) {
    using namespace nvm::detail;
    if (thread_index() >= p.threads) return;
    const nvm::Array<Chunk> chunks = p.array;
    const u64 first = thread_index() / 32 * p.span % p.words / 2;
    u64 sum = 0;
    for (u32 at = lane(); at < p.span / 2; at += 32) {
        const Chunk chunk = chunks[first + at];
        sum += chunk.low + chunk.high;
    }
    add_up(p.total, sum);
}
