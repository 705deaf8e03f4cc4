// SPDX-License-Identifier: BSD-2-Clause
// Adds up GPU memory, a span to a warp, with the widest loads and several in flight.
#include "scan.cuh"

NVM_KERNEL(nvm_scan_plain, scan_params, p) {
    using namespace nvm::detail;
    if (thread_index() >= p.threads) return;
    const Chunk* chunks =
        reinterpret_cast<const Chunk*>(p.memory) + thread_index() / 32 * p.span % p.words / 2;
    u64 sum = 0;
    for (u32 at = lane(); at < p.span / 2; at += 4 * 32) {
        NVM_UNROLL
        for (u32 i = 0; i < 4; ++i) {
            const Chunk chunk = chunks[at + i * 32];
            sum += chunk.low + chunk.high;
        }
    }
    add_up(p.total, sum);
}
