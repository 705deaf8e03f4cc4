// SPDX-License-Identifier: BSD-2-Clause
// Each thread makes the calls of its script.
#include "nvm/array.cuh"
#include "player.h"

namespace {

using namespace nvm::detail;

struct Triple {
    u32 items[3];
};

NVM_FN nvm::Status play(const array_params& params, const array_step& step) {
    const nvm::Array<u32> array = params.array;
    u32* items = reinterpret_cast<u32*>(params.memory) + step.place;
    switch (step.call) {
        case ARRAY_GET:
            return array.get(step.first, *items);
        case ARRAY_SET:
            return array.set(step.first, *items);
        case ARRAY_ADD:
            return array.atomic_add(step.first, *items, *items);
        case ARRAY_ADD_DOUBLE:
            *items = nvm::Array<double>(params.array).atomic_add(step.first, *items);
            break;
        case ARRAY_READ:
            return array.read(step.first, step.count, items);
        case ARRAY_WRITE:
            return array.write(step.first, step.count, items);
        case ARRAY_PREFETCH:
            array.prefetch(step.first, step.count);
            break;
        case ARRAY_PREAD:
            return nvm::pread(params.array.drive, reinterpret_cast<char*>(items) + 1,
                              4 * step.count - 3, step.first);
        case ARRAY_FLUSH:
            return array.flush();
        case ARRAY_FOR_EACH:
            return array.for_each(step.first, step.count, [&](u64 index, u32 item) {
                // An item that came twice would be doubled.
                items[index - step.first] += item;
                // This is no deadlock, even if every slot is another warp's.
                if (index % 61 == 0) array.prefetch(index * 7 % array.size());
            });
        case ARRAY_GET_TRIPLE:
            return nvm::Array<Triple>(params.array)
                .get(step.first, *reinterpret_cast<Triple*>(items));
    }
    return nvm::Status(NVM_OK);
}

}  // namespace

// This leaves 32 registers, so the compiler spills much of the cache's and the queue's state.
#ifdef FEW_REGISTERS
extern "C" __global__ void __launch_bounds__(1024, 2) nvm_array_player(array_params);
#endif

NVM_KERNEL(nvm_array_player, array_params, params) {
    if (thread_index() >= params.threads) return;
    array_step* steps =
        reinterpret_cast<array_step*>(params.steps) + u64{thread_index()} * params.length;
    for (u32 i = 0; i < params.length; ++i) steps[i].status = status_word(play(params, steps[i]));
}
