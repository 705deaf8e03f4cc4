// SPDX-License-Identifier: BSD-2-Clause
// Adds up an array, a span to a warp.
#include "scan.cuh"

NVM_KERNEL(nvm_scan_spans, scan_params, p) {
    using namespace nvm::detail;
    if (thread_index() >= p.threads) return;
    const nvm::Array<u64> words = p.array;
    const u64 first = thread_index() / 32 * p.span % p.words;
    u64 sum = 0;
    words.for_each(first, p.span, [&](u64, u64 word) { sum += word; });
    add_up(p.total, sum);
}
