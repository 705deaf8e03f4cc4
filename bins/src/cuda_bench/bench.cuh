// SPDX-License-Identifier: BSD-2-Clause
// nvm-cuda-bench's kernel. Each thread makes its own requests; a warp fills, checks and copies
// their data together, so the surplus lanes of the last warp stay as helpers.
#pragma once

#include "bench.h"
#include "nvm/detail/pattern.cuh"
#include "nvm/device.cuh"

namespace bench {

using namespace nvm::detail;

// No word of the test pattern ends in this digit.
constexpr u64 kPoison = 0xdeadbeefdeadbeefull;

// One thread's request in one round.
struct Job {
    u64 block;
    u32 blocks;  // 0 if it has none
    bool writes;
};

template <class Source>
struct Saved {
    nvm::RequestOf<Source> request;
    u64 submitted = 0;
};
static_assert(sizeof(Saved<nvm::Drive>) == BENCH_SAVED_BYTES, "the host allocates these");

NVM_FN u32 bucket_of(u64 ns) {
    if (ns < 1 << BENCH_BUCKET_BITS) return static_cast<u32>(ns);
    const u32 shift = highest_one(ns) - BENCH_BUCKET_BITS;
    const u32 bucket = (shift << BENCH_BUCKET_BITS) + static_cast<u32>(ns >> shift);
    return bucket < BENCH_BUCKETS ? bucket : BENCH_BUCKETS - 1;
}

// `source` is the drive or a BlockQueue.
template <class Source>
struct Thread {
    const bench_params& p;
    const Source& source;
    Group warp = {~0u};
    Saved<Source> current = {};
    u64 requests = 0;
    u64 blocks = 0;
    u64 slowest = 0;

    NVM_FN bool has(bench_flag flag) const { return p.flags & flag; }
    NVM_FN u64 bytes(u64 count) const { return count << p.drive.block_shift; }
    NVM_FN u64 failures() const { return NVM_AT(p.totals, bench_totals, failures); }
    NVM_FN u64 place(u64 slot) const { return slot * p.threads + thread_index(); }
    NVM_FN u64 offset(u64 slot) const { return place(slot) * bytes(p.chunk_blocks); }

    NVM_FN nvm::Completion* completion(u32 slot) const {
        return reinterpret_cast<nvm::Completion*>(p.completions) + place(slot);
    }

    NVM_FN Saved<Source>& saved(u32 slot) const {
        return reinterpret_cast<Saved<Source>*>(p.saved)[place(slot)];
    }

    NVM_FN u64 stats(u64 round) const {
        return p.round_stats + (round - p.first_round) * sizeof(bench_round);
    }

    NVM_FN Job job(u64 round) const {
        u64 chunk = place(round);
        if (thread_index() >= p.threads || chunk >= p.requests) return {0, 0, false};
        if (has(BENCH_RANDOM)) chunk = multiply_high(seeded(p.seed, chunk), p.chunks);
        if (has(BENCH_WRAP)) chunk %= p.chunks;
        // No chunk is both read and written, so a read never races a write.
        const bool writes = has(BENCH_WRITES) && (!has(BENCH_READS) || seeded(~p.seed, chunk) & 1);
        if (has(BENCH_READ_BACK) && !writes) return {0, 0, false};
        const u64 block = p.first_block + chunk * p.chunk_blocks;
        const u64 left = p.end_block - block;
        return {block, left < p.chunk_blocks ? static_cast<u32>(left) : p.chunk_blocks,
                writes && !has(BENCH_READ_BACK)};
    }

    // Calls visit(owner, address, drive offset) on every 16 bytes of the jobs that want it.
    template <class Visit>
    NVM_FN void each_chunk(bool wanted, const Job& job, u32 slot, Visit visit) const {
        u32 owners = warp.ballot(wanted);
        if (!owners) return;
        // What an owner has waited for must hold for the whole warp,
        warp.sync();
        for (; owners; owners &= owners - 1) {
            const u32 owner = lowest_one(owners);
            const u64 data = warp.shfl(owner, p.buffer.data + offset(slot));
            const u64 start = bytes(warp.shfl(owner, job.block));
            const u64 whole = bytes(warp.shfl(owner, job.blocks));
            const u64 length = has(BENCH_HEADS) ? sizeof(Chunk) : whole;
            for (u64 at = lane() * sizeof(Chunk); at < length; at += 32 * sizeof(Chunk)) {
                visit(owner, data + at, start + at);
            }
        }
        // and the warp must be done with the slot before the owner submits again.
        warp.sync();
    }

    NVM_FN void issue(u64 round, u32 slot) {
        const Job next = job(round);
        if (has(BENCH_POISON)) {
            each_chunk(next.blocks && !next.writes, next, slot, [](u32, u64 address, u64) {
                store_chunk(address, {kPoison, kPoison});
            });
        }
        if (has(BENCH_WRITES)) {
            const u32 generation = p.generation;
            each_chunk(next.writes, next, slot, [generation](u32, u64 address, u64 at) {
                store_chunk(address, pattern_chunk(at, generation));
            });
        }
        if (!next.blocks) return;
        current.submitted = now_ns();
        current.request = next.writes ? nvm::submit_write(source, next.block, next.blocks, p.buffer,
                                                          offset(slot), completion(slot))
                                      : nvm::submit_read(source, next.block, next.blocks, p.buffer,
                                                         offset(slot), completion(slot));
        if (p.inflight > 1) saved(slot) = current;
    }

    // Waits for a round. Returns the job if it read data, and an empty one otherwise.
    NVM_FN Job finish(u64 round, u32 slot) {
        Job done = job(round);
        u32 bucket = BENCH_BUCKETS;
        if (done.blocks) {
            if (p.inflight > 1) current = saved(slot);
            if (nvm::wait(source, current.request).ok()) {
                const u64 finished = completion(slot)->finished;
                const u64 latency = finished > current.submitted ? finished - current.submitted : 0;
                bucket = bucket_of(latency);
                slowest = latency > slowest ? latency : slowest;
                requests += 1;
                blocks += done.blocks;
                if (p.round_stats) {
                    add64(NVM_AT(stats(round), bench_round, blocks), done.blocks);
                    raise64(NVM_AT(stats(round), bench_round, least_submit), ~current.submitted);
                    raise64(NVM_AT(stats(round), bench_round, last_completion), finished);
                }
            } else {
                add64(failures(), 1);
                done.blocks = 0;
            }
        }
        const Group same = {match_any_sync(warp.lanes, bucket)};
        if (p.histograms && bucket < BENCH_BUCKETS && same.is_leader()) {
            const u32 index = warp_index() % BENCH_HISTOGRAMS * BENCH_BUCKETS + bucket;
            add64(p.histograms + index * sizeof(u64), same.size());
        }
        if (done.writes) done.blocks = 0;
        return done;
    }

    // Any generation will do for a block, unless we wrote it; but all its words must agree.
    NVM_FN void check(const Job& done, u32 slot) const {
        u32 wrong = 0;
        each_chunk(done.blocks, done, slot, [this, &wrong](u32 owner, u64 address, u64 at) {
            const u64 block_start = address - (at & (bytes(1) - 1));
            const u64 generation =
                has(BENCH_READ_BACK) ? p.generation : load_chunk(block_start).low >> 48;
            const Chunk found = load_chunk(address);
            const Chunk expected = pattern_chunk(at, generation);
            const bool low = found.low != expected.low && at + 8 <= p.end_byte;
            if (low || (found.high != expected.high && at + 16 <= p.end_byte)) {
                raise64(NVM_AT(p.totals, bench_totals, least_wrong_byte), ~(low ? at : at + 8));
                wrong |= 1u << owner;
            }
        });
        if (!warp.ballot(wrong)) return;
        for (u32 owner = 0; owner < 32; ++owner) {
            if (warp.ballot(wrong >> owner & 1) && warp.is_leader()) add64(failures(), 1);
        }
    }

    NVM_FN void consume(const Job& done, u64 round, u32 slot) const {
        if (has(BENCH_CHECK)) check(done, slot);
        if (!p.window) return;
        const u64 part = has(BENCH_KEEP) ? round - p.first_round : 0;
        const u64 start = now_ns();
        // A slot and a part of the window are laid out alike.
        const u64 distance = p.window + offset(part) - (p.buffer.data + offset(slot));
        each_chunk(done.blocks, done, slot, [distance](u32, u64 address, u64) {
            store_chunk(address + distance, load_chunk(address));
        });
        if (!done.blocks) return;
        if (has(BENCH_KEEP)) reinterpret_cast<u64*>(p.window_blocks)[place(part)] = done.block + 1;
        if (p.round_stats) {
            raise64(NVM_AT(stats(round), bench_round, least_copy_start), ~start);
            raise64(NVM_AT(stats(round), bench_round, last_copy_end), now_ns());
        }
    }

    // The time at which every warp stops submitting.
    NVM_FN u64 deadline() const {
        if (!p.duration_ns) return ~0ull;
        const u64 now = now_ns();
        const u64 start = NVM_AT(p.totals, bench_totals, start);
        const u64 first = warp.is_leader() ? compare_swap64(start, 0, now) : 0;
        return warp.shfl_leader(first ? first : now) + p.duration_ns;
    }

    NVM_FN void run() {
        u64* const reached = reinterpret_cast<u64*>(p.reached) + warp_index();
        u64 end = has(BENCH_READ_BACK) && *reached < p.end_round ? *reached : p.end_round;
        const u64 stop = deadline();
        const u32 slots = p.inflight + has(BENCH_DOUBLE_BUFFER);
        u32 issue_slot = 0;
        u32 finish_slot = 0;
        for (u64 round = p.first_round; round < end || round - end < p.inflight; ++round) {
            if (round < end && warp.ballot(load64(failures()) || now_ns() >= stop)) end = round;
            const u64 oldest = round - p.inflight;
            const bool finishes = round - p.first_round >= p.inflight;
            const Job done = finishes ? finish(oldest, finish_slot) : Job{0, 0, false};
            // With a spare slot, the next request can run while this one's data is used.
            NVM_NO_UNROLL
            for (u32 step = 0; step < 2; ++step) {
                if (step == has(BENCH_DOUBLE_BUFFER)) {
                    if (finishes) consume(done, oldest, finish_slot);
                } else if (round < end) {
                    issue(round, issue_slot);
                }
            }
            if (++issue_slot == slots) issue_slot = 0;
            if (finishes && ++finish_slot == slots) finish_slot = 0;
        }
        if (warp.is_leader() && !has(BENCH_READ_BACK)) {
            *reached = end;
            raise64(NVM_AT(p.totals, bench_totals, rounds), end);
        }
        report();
    }

    // One lane adds the warp's sums, since atomics on one word take turns.
    NVM_FN void report() {
        for (u32 distance = 16; distance; distance /= 2) {
            requests += warp.shfl(lane() ^ distance, requests);
            blocks += warp.shfl(lane() ^ distance, blocks);
            const u64 other = warp.shfl(lane() ^ distance, slowest);
            slowest = other > slowest ? other : slowest;
        }
        if (!warp.is_leader()) return;
        add64(NVM_AT(p.totals, bench_totals, requests), requests);
        add64(NVM_AT(p.totals, bench_totals, blocks), blocks);
        raise64(NVM_AT(p.totals, bench_totals, slowest), slowest);
    }
};

template <class Source>
NVM_FN void run(const bench_params& p, const Source& source) {
    if (p.flags & BENCH_FLUSH) {
        if (thread_index() == 0) nvm::flush(source);
    } else if (thread_index() / 32 * 32 < p.threads) {
        Thread<Source>{p, source}.run();
    }
}

}  // namespace bench
