// SPDX-License-Identifier: BSD-2-Clause
// How device code reads the fields of a drive, a buffer and an array: anew at each use.
//
// They are kernel parameters, which an instruction can name with no register. But the compiler
// would move each mask, shift and widening of one out of the queue's loops, and keep some forty
// results in registers. These views put no_hoist() in its way.
#pragma once

#include "nvm/array_layout.h"
#include "nvm/detail/platform.cuh"

namespace nvm {
namespace detail {

#define NVM_FIELD(name) \
    NVM_FN auto name() const { return no_hoist(raw_.name); }

class BufferView {
public:
    NVM_FN BufferView(const nvm_buffer& buffer) : raw_(buffer) {}

    NVM_FIELD(data)
    NVM_FIELD(bytes)
    NVM_FIELD(pages)
    NVM_FIELD(page_shift)
    NVM_FIELD(owner)

private:
    const nvm_buffer& raw_;
};

class DriveView {
public:
    NVM_FN DriveView(const nvm_drive& drive) : raw_(drive) {}

    NVM_FN BufferView lists() const { return raw_.lists; }
    NVM_FN BufferView bounce() const { return raw_.bounce; }
    NVM_FIELD(blocks)
    NVM_FIELD(timeout_ns)
    NVM_FIELD(states)
    NVM_FIELD(free_cids)
    NVM_FIELD(marks)
    NVM_FIELD(records)
    NVM_FIELD(sq)
    NVM_FIELD(cq)
    NVM_FIELD(doorbells)
    NVM_FIELD(completion_pool)
    NVM_FIELD(failure)
    NVM_FIELD(timeout_ack)
    NVM_FIELD(routes)
    NVM_FIELD(reciprocal)
    NVM_FIELD(block_shift)
    NVM_FIELD(command_shift)
    NVM_FIELD(nsid)
    NVM_FIELD(flags)
    NVM_FIELD(owner)
    NVM_FIELD(queues)
    NVM_FIELD(cids)
    NVM_FIELD(sq_entries)
    NVM_FIELD(cq_entries)
    NVM_FIELD(cq_batch)
    NVM_FIELD(sq_stride)
    NVM_FIELD(cq_stride)
    NVM_FIELD(doorbell_stride)
    NVM_FIELD(list_bytes)
    NVM_FIELD(pool_mask)
    NVM_FIELD(mark_bits)
    NVM_FIELD(members)
    NVM_FIELD(member_queues)
    NVM_FIELD(unit_shift)

private:
    const nvm_drive& raw_;
};

class ArrayView {
public:
    NVM_FN ArrayView(const nvm_array& array) : raw_(array) {}

    NVM_FN const nvm_drive& drive() const { return raw_.drive; }
    NVM_FN BufferView slots() const { return raw_.slots; }
    NVM_FIELD(bytes)
    NVM_FIELD(copy)
    NVM_FIELD(sets)
    NVM_FIELD(line_ios)
    NVM_FIELD(counter_shards)
    NVM_FIELD(fault)
    NVM_FIELD(reciprocal)
    NVM_FIELD(base_block)
    NVM_FIELD(first_block)
    NVM_FIELD(end_block)
    NVM_FIELD(set_count)
    NVM_FIELD(start)
    NVM_FIELD(line_shift)
    NVM_FIELD(writable)

private:
    const nvm_array& raw_;
};

#undef NVM_FIELD

}  // namespace detail
}  // namespace nvm
