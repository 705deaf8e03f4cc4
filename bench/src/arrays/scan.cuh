// SPDX-License-Identifier: BSD-2-Clause
// What the kernels that add up words have in common.
#pragma once

#include "nvm/array.cuh"
#include "params.h"

namespace nvm {
namespace detail {

// Adds a whole warp's sums to the word at `total`.
NVM_FN void add_up(u64 total, u64 sum) {
    for (u32 step = 16; step; step /= 2) sum += shfl_sync(~0u, sum, lane() ^ step);
    if (!lane()) add64(total, sum);
}

// Adds up 32-bit items, each once, in a scattered order. Their number is a power of two, so both
// an odd factor and a shift with XOR permute the indices.
template <class Items>
NVM_FN void add_up_at_random(const Items& items, const scan_params& p) {
    if (thread_index() >= p.threads) return;
    const u32 mask = 2 * p.words - 1;
    u64 sum = 0;
    for (u32 number = thread_index(); number <= mask; number += p.threads) {
        const u32 mixed = number * 0x9e3779b1 & mask;
        sum += items[(mixed ^ mixed >> 13) * 0x85ebca6b & mask];
    }
    add_up(p.total, sum);
}

}  // namespace detail
}  // namespace nvm
