// SPDX-License-Identifier: BSD-2-Clause
// From a gather's indices to its rows.
#pragma once

#include "kernel.h"
#include "nvm/device.cuh"

namespace nvm {
namespace detail {

NVM_FN u64 load_index(const nvm_gather_params& params, u64 position) {
    if (!params.indices) return 0;
    const u64 at = params.indices + position * params.index_stride;
    const u64 word = params.index_bytes == 8   ? *reinterpret_cast<const u64*>(at)
                     : params.index_bytes == 4 ? *reinterpret_cast<const u32*>(at)
                     : params.index_bytes == 2 ? *reinterpret_cast<const unsigned short*>(at)
                                               : *reinterpret_cast<const unsigned char*>(at);
    const u64 sign = u64{params.index_signed} << (8 * params.index_bytes - 1);
    return (word ^ sign) - sign;
}

NVM_FN void report_index(const nvm_gather_params& params, u64 position, u64 index) {
    if (fetch_add64(NVM_AT(params.fault, nvm_gather_fault, count), 1)) return;
    nvm_gather_fault& fault = *reinterpret_cast<nvm_gather_fault*>(params.fault);
    fault.position = position;
    fault.index = index;
    fault.is_signed = params.index_signed;
    fault.rows = params.rows;
}

// Whether the index at `position` names a row. If not, the lane with its first `part` reports that.
NVM_FN bool find_row(const nvm_gather_params& params, u64 position, u64 part, u64& row) {
    row = load_index(params, position);
    // A negative index is a huge one.
    if (row >= params.rows && !part) report_index(params, position, row);
    return row < params.rows;
}

}  // namespace detail
}  // namespace nvm
