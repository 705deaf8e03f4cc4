// SPDX-License-Identifier: BSD-2-Clause
// From a gather's indices to its rows, and the record of its faults.
#pragma once

#include "kernel.h"
#include "nvm/device.cuh"

namespace nvm {
namespace detail {

// An item of one of the sort's arrays, which an earlier kernel wrote or a later one reads.
NVM_FN u32& item(u64 array, u64 index) { return reinterpret_cast<u32*>(array)[index]; }

NVM_FN u64 load_index(const nvm_gather_batch& batch, u64 position) {
    if (!batch.indices) return 0;
    const u64 at = batch.indices + position * batch.index_stride;
    const u64 word = batch.index_bytes == 8   ? *reinterpret_cast<const u64*>(at)
                     : batch.index_bytes == 4 ? *reinterpret_cast<const u32*>(at)
                     : batch.index_bytes == 2 ? *reinterpret_cast<const unsigned short*>(at)
                                              : *reinterpret_cast<const unsigned char*>(at);
    const u64 sign = u64{batch.index_signed} << (8 * batch.index_bytes - 1);
    return (word ^ sign) - sign;
}

// Whether this thread is the first to add to a counter of the fault record. The load spares the
// others an atomic over PCIe.
NVM_FN bool is_first(u64 counter) { return !load64(counter) && !fetch_add64(counter, 1); }

// Tables share queues, so the queues' own record of a failure does not say whose gather it spoilt.
NVM_FN void report_read(const nvm_gather_batch& batch, u64 lba, u32 nvme_status) {
    if (!is_first(NVM_AT(batch.fault, nvm_gather_fault, failed_reads))) return;
    store64(NVM_AT(batch.fault, nvm_gather_fault, lba), lba);
    store64(NVM_AT(batch.fault, nvm_gather_fault, nvme_status), nvme_status);
}

// What the index at one position asks for.
struct Row {
    enum Kind : u32 { kNone, kZeros, kData };
    Kind kind = kNone;
    u64 index = 0;
    u64 start = 0;  // its first byte on the drive; 0 for zeros
    u64 to = 0;
};

// An index that names no row gives kNone, and is reported by the caller that `reports`.
NVM_FN Row find_row(const nvm_gather_batch& batch, u64 position, bool reports) {
    const u64 index = load_index(batch, position), to = batch.out + position * batch.out_stride;
    if (batch.has_padding && index == batch.padding) return {Row::kZeros, index, 0, to};
    // A negative index is a huge one.
    if (index < batch.rows) return {Row::kData, index, batch.offset + index * batch.row_bytes, to};
    if (reports && is_first(NVM_AT(batch.fault, nvm_gather_fault, bad_indices))) {
        store64(NVM_AT(batch.fault, nvm_gather_fault, position), batch.first_position + position);
        store64(NVM_AT(batch.fault, nvm_gather_fault, index), index);
    }
    return {};
}

// Whether the drive's bytes from `start` to `end` can be read in the page cache.
NVM_FN bool is_in_place(const nvm_gather_batch& batch, u64 start, u64 end) {
    return batch.file && (!batch.zones || start == end || is_pinned(batch.zones, start, end));
}

}  // namespace detail
}  // namespace nvm
