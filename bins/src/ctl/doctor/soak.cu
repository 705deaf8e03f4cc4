// SPDX-License-Identifier: BSD-2-Clause
// Each warp keeps one read in flight, into poisoned memory, and checks its bytes as soon as it has
// seen the completion.
#include "nvm/detail/pattern.cuh"
#include "nvm/device.cuh"
#include "soak.h"

namespace doctor {

using namespace nvm::detail;

struct Warp {
    const doctor_soak_params& p;
    Group all = {~0u};

    NVM_FN u64 block_bytes() const { return u64{1} << p.drive.block_shift; }
    NVM_FN u64 slot() const { return warp_index() * (p.request_bytes + block_bytes()); }

    // Every bit differs from what is expected, whatever the drive holds.
    NVM_FN void poison(u64 expected) const {
        for (u64 at = lane() * sizeof(Chunk); at < p.request_bytes; at += 32 * sizeof(Chunk)) {
            const Chunk good = load_chunk(expected + at);
            store_chunk(p.buffer.data + slot() + at, {~good.low, ~good.high});
        }
    }

    // It starts at the end, which the drive is likely to have written last.
    NVM_FN bool holds(u64 expected) const {
        u64 difference = 0;
        for (u64 back = (lane() + 1) * sizeof(Chunk); back <= p.request_bytes;
             back += 32 * sizeof(Chunk)) {
            const Chunk found = load_chunk(p.buffer.data + slot() + p.request_bytes - back);
            const Chunk good = load_chunk(expected + p.request_bytes - back);
            difference |= (found.low ^ good.low) | (found.high ^ good.high);
        }
        return !all.ballot(difference != 0);
    }

    NVM_FN bool read(u64 from, u64 bytes, u64 to) const {
        const u32 shift = p.drive.block_shift;
        // Every lane's poison comes before the command,
        all.sync();
        const bool failed = all.is_leader() &&
                            !nvm::read(p.drive, from >> shift, bytes >> shift, p.buffer, to).ok();
        // and what the leader has waited for holds for every lane.
        all.sync();
        return !all.ballot(failed);
    }

    NVM_FN void run() const {
        doctor_soak_counts counts = {};
        const u64 end = now_ns() + p.duration_ns;
        do {
            const u64 random = seeded(p.seed, counts.reads * p.warps + warp_index());
            const u64 at = multiply_high(random, p.extents * p.extent_bytes / p.request_bytes) *
                           p.request_bytes;
            const u64 from = at / p.extent_bytes * p.extent_stride + at % p.extent_bytes;
            poison(p.sample + at);
            const u64 start = now_ns();
            if (!read(from, p.request_bytes, slot())) break;
            const u64 latency = now_ns() - start;
            if (!holds(p.sample + at)) {
                if (!read(from, block_bytes(), slot() + p.request_bytes)) break;
                ++(holds(p.sample + at) ? counts.late : counts.wrong);
            }
            const u64 place = warp_index() * p.kept + counts.reads++ % p.kept;
            if (all.is_leader()) store_word(p.latencies + place * sizeof(u64), latency);
        } while (!all.ballot(now_ns() >= end));
        if (!all.is_leader()) return;
        add64(NVM_AT(p.counts, doctor_soak_counts, reads), counts.reads);
        add64(NVM_AT(p.counts, doctor_soak_counts, late), counts.late);
        add64(NVM_AT(p.counts, doctor_soak_counts, wrong), counts.wrong);
    }
};

}  // namespace doctor

NVM_KERNEL(nvm_doctor_soak, doctor_soak_params, params) {
    if (nvm::detail::warp_index() < params.warps) doctor::Warp{params}.run();
}
