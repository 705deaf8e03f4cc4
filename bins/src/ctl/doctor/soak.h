/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel behind `nvm-ctl doctor --soak`. */
#ifndef NVM_DOCTOR_SOAK_H
#define NVM_DOCTOR_SOAK_H

#include "nvm/layout.h"

struct doctor_soak_counts {
    nvm_u64 reads;
    nvm_u64 late;  /* reads whose bytes were right only after a further command */
    nvm_u64 wrong; /* reads whose bytes stayed wrong */
};

/* The sample is `extents` runs of `extent_bytes`, which start `extent_stride` bytes apart. */
struct doctor_soak_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer; /* for each warp, room for a request and a further block */
    nvm_u64 sample;           /* as the CPU read it */
    nvm_u64 extents;
    nvm_u64 extent_bytes;
    nvm_u64 extent_stride;
    nvm_u64 request_bytes; /* divides extent_bytes */
    nvm_u64 counts;        /* a doctor_soak_counts */
    nvm_u64 latencies;     /* for each warp, those of its last `kept` reads, in nanoseconds */
    nvm_u64 kept;
    nvm_u64 warps;
    nvm_u64 duration_ns;
    nvm_u64 seed;
};

#endif /* NVM_DOCTOR_SOAK_H */
