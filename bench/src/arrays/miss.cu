// SPDX-License-Identifier: BSD-2-Clause
// Each thread reads and checks one word of a line that is not cached, again and again.
#include "nvm/array.cuh"
#include "nvm/detail/pattern.cuh"
#include "params.h"

NVM_KERNEL(nvm_miss, miss_params, p) {
    using namespace nvm::detail;
    if (thread_index() >= p.threads) return;
    const nvm::Array<u64> words = p.array;
    for (u32 round = 0; round < p.rounds; ++round) {
        // The size is a power of two, so an odd factor scatters the lines and repeats none.
        const u64 number = p.first + u64{round} * p.threads + thread_index();
        const u64 at = (number * 0x9e3779b97f4a7c15ull << p.array.line_shift) & (p.array.bytes - 1);
        u64 word = 0;
        if (!words.get(at / sizeof(u64), word).ok()) return;
        if (word != pattern_word(at, 0)) add64(p.wrong, 1);
    }
}
