// SPDX-License-Identifier: BSD-2-Clause
// From a gather's indices to its rows, and the record of its faults.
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

// Whether this thread is the first to add to a counter of the fault record. The load spares the
// others an atomic over PCIe.
NVM_FN bool is_first(u64 counter) { return !load64(counter) && !fetch_add64(counter, 1); }

NVM_FN void report_index(const nvm_gather_params& params, u64 position, u64 index) {
    if (!is_first(NVM_AT(params.fault, nvm_gather_fault, bad_indices))) return;
    store64(NVM_AT(params.fault, nvm_gather_fault, position), position);
    store64(NVM_AT(params.fault, nvm_gather_fault, index), index);
}

// Tables share queues, so the queues' own record of a failure does not say whose gather it spoilt.
NVM_FN void report_read(const nvm_gather_params& params, u64 lba, u32 nvme_status) {
    if (!is_first(NVM_AT(params.fault, nvm_gather_fault, failed_reads))) return;
    store64(NVM_AT(params.fault, nvm_gather_fault, lba), lba);
    store64(NVM_AT(params.fault, nvm_gather_fault, nvme_status), nvme_status);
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
