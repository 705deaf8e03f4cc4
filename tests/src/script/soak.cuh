// SPDX-License-Identifier: BSD-2-Clause
// Each thread reads and writes blocks of its own, and takes its own way through the calls. Every
// write has a new generation, and every byte that is read is checked against the last.
#pragma once

#include "nvm/detail/pattern.cuh"
#include "nvm/device.cuh"
#include "soak.h"

namespace soak {

using namespace nvm::detail;

// `source` is the drive or a BlockQueue.
template <class Source>
struct Thread {
    const soak_params& p;
    const Source& source;
    u64 generations = 0;  // 16 bits for each block
    u32 reads = 0;
    u32 writes = 0;

    NVM_FN u64 block(u32 own) const { return u64{thread_index()} * SOAK_BLOCKS + own; }
    NVM_FN u64 serial(u32 place) const { return u64{thread_index()} * SOAK_PLACES + place; }
    NVM_FN u64 offset(u32 place) const { return serial(place) * SOAK_BLOCK_BYTES; }
    NVM_FN u64 generation(u32 own) const { return generations >> 16 * own & 0xffff; }

    NVM_FN nvm::Completion* completion(u32 place) const {
        return reinterpret_cast<nvm::Completion*>(p.completions) + serial(place);
    }

    NVM_FN Chunk expected(u32 own, u32 at) const {
        return pattern_chunk(block(own) * SOAK_BLOCK_BYTES + at, generation(own));
    }

    // Reads use place 0, and writes place 1.
    NVM_FN void prepare_write(u32 own) {
        generations ^= (generation(own) ^ ((generation(own) + 1) & 0xffff)) << 16 * own;
        for (u32 at = 0; at < SOAK_BLOCK_BYTES; at += sizeof(Chunk)) {
            store_chunk(p.buffer.data + offset(1) + at, expected(own, at));
        }
        ++writes;
    }

    // Spoils the place afterwards, so that the next read cannot pass on what is there.
    NVM_FN void check_read(u32 own) {
        bool wrong = false;
        for (u32 at = 0; at < SOAK_BLOCK_BYTES; at += sizeof(Chunk)) {
            const Chunk found = load_chunk(p.buffer.data + offset(0) + at);
            wrong |= found.low != expected(own, at).low || found.high != expected(own, at).high;
        }
        store_chunk(p.buffer.data + offset(0), {0, 0});
        if (wrong) add64(NVM_AT(p.totals, soak_totals, wrong), 1);
        ++reads;
    }

    // A read, a write, or both at once. Returns whether the drive still works.
    NVM_FN bool step(u64 random) {
        const u32 from = random % SOAK_BLOCKS;
        const u32 to = (from + 1) % SOAK_BLOCKS;
        const u32 way = (random >> 8) % 4;
        if (way != 0) prepare_write(to);
        bool ok;
        if (way == 0) {
            ok = nvm::read(source, block(from), 1, p.buffer, offset(0)).ok();
        } else if (way == 1) {
            ok = nvm::write(source, block(to), 1, p.buffer, offset(1)).ok();
        } else {
            auto read =
                nvm::submit_read(source, block(from), 1, p.buffer, offset(0), completion(0));
            auto write =
                nvm::submit_write(source, block(to), 1, p.buffer, offset(1), completion(1));
            if (way == 2) nvm::test(source, read);
            ok = nvm::wait(source, write).ok();
            ok &= nvm::wait(source, read).ok();
        }
        if (ok && way != 1) check_read(from);
        return ok;
    }
};

template <class Source>
NVM_FN void run(const soak_params& p, const Source& source) {
    if (thread_index() >= p.threads) return;
    Thread<Source> thread{p, source};
    for (u32 done; (done = thread.reads + thread.writes) < p.commands;) {
        if (!thread.step(seeded(seeded(p.seed, thread_index()), done))) break;
    }
    add64(NVM_AT(p.totals, soak_totals, reads), thread.reads);
    add64(NVM_AT(p.totals, soak_totals, writes), thread.writes);
}

}  // namespace soak
