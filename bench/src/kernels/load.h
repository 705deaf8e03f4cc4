/* SPDX-License-Identifier: BSD-2-Clause */
/* What the host tells each of the benchmark's kernels. */
#ifndef NVM_LOAD_H
#define NVM_LOAD_H

#include "nvm/layout.h"

/* What a round of the overlap kernel does. */
enum load_form {
    LOAD_BLOCKING = 0, /* read, then compute */
    LOAD_ASYNC = 1,    /* compute while the next read runs */
    LOAD_NO_READS = 2,
};

struct load_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer;
    nvm_u64 completions; /* one a thread */
    nvm_u64 wrong;       /* counts reads whose data was not the test pattern */
    nvm_u64 started;     /* where the first thread leaves the time, in 32 bits */
    nvm_u64 mapping;     /* of the file, for the zero-copy kernel */
    nvm_u32 threads;
    nvm_u32 bytes;  /* of a read */
    nvm_u32 chunks; /* the reads that fit the drive */
    nvm_u32 last;   /* the offset of the last 16 bytes that a read moves */
    nvm_u32 seed;
    nvm_u32 duration_ns;
    nvm_u32 form; /* this and the next two are the overlap kernel's */
    nvm_u32 rounds;
    nvm_u32 work; /* hashes a round */
    nvm_u32 reserved;
};

#endif /* NVM_LOAD_H */
