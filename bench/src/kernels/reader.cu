// SPDX-License-Identifier: BSD-2-Clause
// The plain read kernel: each thread reads random chunks with the blocking call.
#include "load.cuh"

NVM_KERNEL(nvm_load_reader, load_params, p) {
    using namespace load;
    if (thread_index() >= p.threads || is_too_late(p)) return;
    Chunks chunks(p);
    const Timer timer;
    do {
        chunks.advance();
        const u64 offset = u64{thread_index()} * p.bytes;
        if (!nvm::read(p.drive, first_block(p, chunks.current(p)), blocks(p), p.buffer, offset)
                 .ok()) {
            return;
        }
        check(p, chunks.current(p), offset);
    } while (timer.running(p));
}
