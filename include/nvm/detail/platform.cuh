// SPDX-License-Identifier: BSD-2-Clause
// Chooses the primitives that everything else is written in: PTX, or plain C++.
#pragma once

#include "nvm/layout.h"

namespace nvm {
namespace detail {

using u32 = nvm_u32;
using u64 = nvm_u64;

// The widest single access.
struct alignas(16) Chunk {
    u64 low;
    u64 high;
};

// The address of a word that only one block's threads use, in shared or global memory. The
// primitives that take one work at block scope.
struct BlockWord {
    u64 address;
};

// A call site at which lanes converge. The CPU simulator has no program counter to tell sites
// apart.
enum class Site : u32 { kSubmit, kWait, kTest, kBlocking, kBytes, kCommand, kLeave, kOther };

}  // namespace detail
}  // namespace nvm

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#include "nvm/detail/cuda.cuh"
#else
#include "nvm/detail/simulator.cuh"
#endif

// The address of a field of the structure at `address`.
#define NVM_AT(address, type, member) \
    reinterpret_cast<::nvm_u64>(&reinterpret_cast<type*>(address)->member)
