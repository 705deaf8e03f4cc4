/* SPDX-License-Identifier: BSD-2-Clause */
/* What nvm-cuda-bench shares with its kernel. */
#ifndef NVM_BENCH_H
#define NVM_BENCH_H

#include "nvm/layout.h"

enum {
    /* A latency below 64 ns has its own bucket; above that, each doubling has 64. */
    BENCH_BUCKET_BITS = 6,
    BENCH_BUCKETS = 40 << BENCH_BUCKET_BITS,
    /* Warps spread over this many histograms, so that few add to one word at a time. */
    BENCH_HISTOGRAMS = 32,
    /* Room for a request that is not in registers. */
    BENCH_SAVED_BYTES = 32,
};

enum bench_flag {
    BENCH_READS = 1,
    BENCH_WRITES = 2, /* with BENCH_READS, a hash of the chunk's place decides */
    BENCH_RANDOM = 4,
    BENCH_WRAP = 8,           /* go round the range */
    BENCH_POISON = 16,        /* spoil a destination before reading into it */
    BENCH_CHECK = 32,         /* compare what was read with the test pattern */
    BENCH_DOUBLE_BUFFER = 64, /* submit the next read before using the last one's data */
    BENCH_KEEP = 128,         /* each round has its own part of the window */
    BENCH_READ_BACK = 256,    /* read what an earlier launch wrote */
    BENCH_FLUSH = 512,        /* only flush */
    BENCH_HEADS = 1024,       /* a read moves only its first 16 bytes */
};

/* "Least" fields hold the complement, so that zeroed memory is a valid start. */
struct bench_totals {
    nvm_u64 start;
    nvm_u64 requests;
    nvm_u64 blocks;
    nvm_u64 rounds; /* the most that any warp reached */
    nvm_u64 slowest;
    nvm_u64 failures; /* requests that failed, or that read wrong bytes */
    nvm_u64 least_wrong_byte;
};

struct bench_round {
    nvm_u64 blocks;
    nvm_u64 least_submit;
    nvm_u64 last_completion;
    nvm_u64 least_copy_start;
    nvm_u64 last_copy_end;
};

/* In round r, thread t makes request r * threads + t. An address that is not wanted is 0. */
struct bench_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer; /* a chunk for each slot of each thread */
    nvm_u64 completions;      /* the same of nvm_completion, */
    nvm_u64 saved;            /* and of BENCH_SAVED_BYTES */
    nvm_u64 totals;
    nvm_u64 histograms;
    nvm_u64 reached;       /* for each warp, the round at which it stopped writing */
    nvm_u64 window;        /* where read data is copied */
    nvm_u64 window_blocks; /* with BENCH_KEEP, each chunk's first block plus one */
    nvm_u64 round_stats;
    nvm_u64 first_round;
    nvm_u64 end_round;
    nvm_u64 requests;
    nvm_u64 duration_ns;
    nvm_u64 first_block;
    nvm_u64 end_block;
    nvm_u64 end_byte; /* a file may end inside its last block */
    nvm_u64 chunks;   /* in the range; the last may be short */
    nvm_u64 seed;
    nvm_u32 threads;
    nvm_u32 inflight;
    nvm_u32 chunk_blocks;
    nvm_u32 flags;
    nvm_u32 generation;
    nvm_u32 reserved;
};

#endif /* NVM_BENCH_H */
