// SPDX-License-Identifier: BSD-2-Clause
// Chooses the primitives that everything else is written in: PTX, or their host stand-ins.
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

// A place where lanes gather. The host build has no program counter to tell them apart by.
enum class Site : u32 { kSubmit, kWait, kTest, kBlocking, kOther };

}  // namespace detail
}  // namespace nvm

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#include "nvm/detail/cuda.cuh"
#else
#include "nvm/detail/host.cuh"
#endif

// The address of a member of the structure at `address`.
#define NVM_AT(address, type, member) \
    reinterpret_cast<::nvm_u64>(&reinterpret_cast<type*>(address)->member)
