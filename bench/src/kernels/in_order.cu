// SPDX-License-Identifier: BSD-2-Clause
// Reads the whole drive, in order, into a buffer of its size.
#include "load.cuh"

NVM_KERNEL(nvm_load_in_order, load_params, p) {
    using namespace load;
    if (thread_index() >= p.threads) return;
    for (u32 chunk = thread_index(); chunk < p.chunks; chunk += p.threads) {
        const u64 offset = u64{chunk} * p.bytes;
        if (!nvm::read(p.drive, first_block(p, chunk), blocks(p), p.buffer, offset).ok()) return;
        check(p, chunk, offset);
    }
}
