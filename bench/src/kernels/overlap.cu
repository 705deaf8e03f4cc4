// SPDX-License-Identifier: BSD-2-Clause
// Reads and computes, either in turn or both at once. Each thread has two places in the buffer.
#include "load.cuh"

NVM_KERNEL(nvm_load_overlap, load_params, p) {
    using namespace load;
    if (thread_index() >= p.threads) return;
    nvm::Completion* const completion =
        reinterpret_cast<nvm::Completion*>(p.completions) + thread_index();
    Chunks chunks(p);
    u64 hash = thread_index();
    for (u32 round = 0; round < p.rounds; ++round) {
        chunks.advance();
        const u64 offset = u64{thread_index() * 2 + round % 2} * p.bytes;
        nvm::Request request;
        if (p.form != LOAD_NO_READS) {
            request = nvm::submit_read(p.drive, first_block(p, chunks.current(p)), blocks(p),
                                       p.buffer, offset, completion);
        }
        // The work is on what the last round read, and comes before the wait or after it.
        NVM_NO_UNROLL
        for (u32 step = 0; step < 2; ++step) {
            if (step == (p.form != LOAD_ASYNC)) {
                for (u32 i = 0; i < p.work; ++i) hash = mix(hash);
            } else if (p.form != LOAD_NO_READS) {
                if (!nvm::wait(p.drive, request).ok()) return;
                hash ^= check(p, chunks.current(p), offset);
            }
        }
    }
    // Keeps the compiler from dropping the work.
    store_word(p.buffer.data + u64{thread_index()} * 2 * p.bytes, hash);
}
