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

}  // namespace detail
}  // namespace nvm
