// SPDX-License-Identifier: BSD-2-Clause
// From a batch's indices to its rows, and the record of its faults.
#pragma once

#include "kernel.h"
#include "nvm/device.cuh"

namespace nvm {
namespace detail {

// An item of an array that the host or an earlier kernel wrote, or that a later kernel reads.
template <class T = u32>
NVM_FN T& item(u64 array, u64 index) {
    return reinterpret_cast<T*>(array)[index];
}

// A negative integer becomes a huge one.
NVM_FN u64 load_integer(const nvm_integers& list, u64 position) {
    if (!list.address) return 0;
    const u64 at = list.address + position * list.stride;
    const u64 word = list.bytes == 8   ? item<u64>(at, 0)
                     : list.bytes == 4 ? item<u32>(at, 0)
                     : list.bytes == 2 ? item<unsigned short>(at, 0)
                                       : item<unsigned char>(at, 0);
    const u64 sign = u64{list.is_signed} << (8 * list.bytes - 1);
    return (word ^ sign) - sign;
}

// Whether this thread is the first to add to a counter of the fault record. The load spares the
// others an atomic over PCIe.
NVM_FN bool is_first(u64 counter) { return !load64(counter) && !fetch_add64(counter, 1); }

// Tables share queues, so the queues' own record of a failure does not say whose gather it spoilt.
NVM_FN void report_command(const nvm_gather_batch& batch, bool is_write, u64 lba, u32 nvme_status) {
    if (batch.failure_flag) store32(batch.failure_flag, 1);
    if (!is_first(NVM_AT(batch.fault, nvm_gather_fault, failed_commands))) return;
    store64(NVM_AT(batch.fault, nvm_gather_fault, is_write), is_write);
    store64(NVM_AT(batch.fault, nvm_gather_fault, lba), lba);
    store64(NVM_AT(batch.fault, nvm_gather_fault, nvme_status), nvme_status);
}

NVM_FN void report_index(const nvm_gather_batch& batch, u64 position, u64 index, u64 length = 0,
                         u64 place = 0) {
    if (!is_first(NVM_AT(batch.fault, nvm_gather_fault, bad_indices))) return;
    store64(NVM_AT(batch.fault, nvm_gather_fault, position), batch.first_position + position);
    store64(NVM_AT(batch.fault, nvm_gather_fault, index), index);
    store64(NVM_AT(batch.fault, nvm_gather_fault, length), length);
    store64(NVM_AT(batch.fault, nvm_gather_fault, place), place);
}

// Where a row starts on the drive. The shard index mostly leaves one or two shards to search.
NVM_FN u64 start_of(const nvm_gather_batch& batch, u64 row) {
    if (!batch.shards) return batch.offset + row * batch.row_bytes;
    u32 low = item(batch.shard_index, row >> batch.shard_index_shift);
    for (u32 high = item(batch.shard_index, (row >> batch.shard_index_shift) + 1); low < high;) {
        const u32 middle = high - (high - low) / 2;
        if (item<nvm_shard>(batch.shards, middle).first_row <= row) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    const nvm_shard shard = item<nvm_shard>(batch.shards, low);
    return shard.offset + (row - shard.first_row) * batch.row_bytes;
}

// What the index at one position asks for.
struct Row {
    enum Kind : u32 { kNone, kZeros, kData };
    Kind kind = kNone;
    u64 index = 0;
    u64 start = 0;  // its first byte on the drive; 0 for zeros
    u64 place = 0;  // its address in the caller's memory
};

// A position that a cache has served gives kNone. So does an index that names no row, which is
// reported by the caller that `reports`.
NVM_FN Row find_row(const nvm_gather_batch& batch, u64 position, bool reports) {
    if (batch.served && item<unsigned char>(batch.served, position)) return {};
    const u64 index = load_integer(batch.indices, position);
    const u64 place = batch.memory + position * batch.stride;
    if (batch.has_padding && index == batch.padding) return {Row::kZeros, index, 0, place};
    if (index < batch.rows) return {Row::kData, index, start_of(batch, index), place};
    if (reports) report_index(batch, position, index);
    return {};
}

// Whether the drive's bytes from `start` to `end` can be read in the page cache.
NVM_FN bool is_in_place(const nvm_gather_batch& batch, u64 start, u64 end) {
    return batch.file && (!batch.zones || start == end || is_pinned(batch.zones, start, end));
}

// The warp copies each lane's row. A row may have more bytes than one copy can count.
NVM_FN void copy_rows(u64 to, u64 from, u64 bytes) {
    constexpr u64 kStep = 1 << 20;
    const Group warp = {~0u};
    for (u64 done = 0; warp.ballot(done < bytes); done += kStep)
        copy_exactly(warp, to + done, from + done, done < bytes ? min(bytes - done, kStep) : 0);
}

// The sum of `own` over the warp's lanes up to this one.
template <class T>
NVM_FN T sum_up_to_lane(T own) {
    const Group warp = {~0u};
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const T lower = warp.shfl((lane() - distance) % 32, own);
        if (lane() >= distance) own += lower;
    }
    return own;
}

// Adds the lanes' bytes to one of the table's counts.
NVM_FN void add_count(u64 count, u64 bytes) {
    if (!Group{~0u}.ballot(bytes)) return;
    bytes = sum_up_to_lane(bytes);
    if (lane() == 31) add64(count, bytes);
}

}  // namespace detail
}  // namespace nvm
