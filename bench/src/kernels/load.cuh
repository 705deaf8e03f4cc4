// SPDX-License-Identifier: BSD-2-Clause
// What the benchmark's kernels have in common: what they read, and how they check it.
#pragma once

#include "load.h"
#include "nvm/detail/pattern.cuh"
#include "nvm/device.cuh"

namespace load {

using namespace nvm::detail;

// A thread's random chunks. One word of state leaves the registers to the code under test.
struct Chunks {
    u32 state;

    NVM_FN explicit Chunks(const load_params& p)
        : state(static_cast<u32>(seeded(p.seed, thread_index()))) {}

    NVM_FN void advance() { state = state * 747796405u + (thread_index() * 2 + 1); }
    NVM_FN u32 current(const load_params& p) const { return u64{state} * p.chunks >> 32; }
};

// A thread's clock. The host keeps a run under four seconds.
struct Timer {
    u32 start = static_cast<u32>(now_ns());

    NVM_FN bool running(const load_params& p) const {
        return static_cast<u32>(now_ns()) - start < p.duration_ns;
    }
};

// Whether this thread found no room on the GPU until the run was over. It would start a second run,
// with few others, and the launch's rate would be the average of the two.
NVM_FN bool is_too_late(const load_params& p) {
    u32 first = load32(p.started);
    if (!first) first = compare_swap32(p.started, 0, static_cast<u32>(now_ns()));
    return first && !Timer{first}.running(p);
}

NVM_FN u32 blocks(const load_params& p) { return p.bytes >> p.drive.block_shift; }
NVM_FN u64 first_block(const load_params& p, u32 chunk) { return u64{chunk} * blocks(p); }

// Checks both ends of a chunk, and returns its first word. What the place held before is another
// chunk's, so a lost transfer cannot pass.
NVM_FN u64 check(const load_params& p, u32 chunk, u64 offset) {
    const u64 first = load_word(p.buffer.data + offset);
    const u64 last = load_word(p.buffer.data + offset + p.last + 8);
    const u64 at = u64{chunk} * p.bytes;
    if (first != pattern_word(at, 0) || last != pattern_word(at + p.last + 8, 0)) add64(p.wrong, 1);
    return first;
}

// Reads random chunks from `source`, a drive or a BlockQueue, until the run is over.
template <class Source>
NVM_FN void read_chunks(const load_params& p, const Source& source) {
    if (thread_index() >= p.threads || is_too_late(p)) return;
    Chunks chunks(p);
    const Timer timer;
    do {
        chunks.advance();
        const u64 offset = u64{thread_index()} * p.bytes;
        if (!nvm::read(source, first_block(p, chunks.current(p)), blocks(p), p.buffer, offset)
                 .ok()) {
            return;
        }
        check(p, chunks.current(p), offset);
    } while (timer.running(p));
}

}  // namespace load
