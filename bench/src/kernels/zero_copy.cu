// SPDX-License-Identifier: BSD-2-Clause
// The zero-copy kernel: 16 bytes a thread of random chunks, from the file's registered mapping.
#include "load.cuh"

NVM_KERNEL(nvm_load_zero_copy, load_params, p) {
    using namespace load;
    if (thread_index() >= p.threads) return;
    const u64 offset = u64{thread_index()} * sizeof(Chunk);
    const u64 chunk = seeded(p.seed, offset / p.bytes) % p.chunks;
    const u64 at = chunk * p.bytes + offset % p.bytes;
    const Chunk data = load_chunk(p.mapping + at);
    store_chunk(p.buffer.data + offset, data);
    if (data.low != pattern_word(at, 0)) add64(p.wrong, 1);
}
