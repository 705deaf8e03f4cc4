/* SPDX-License-Identifier: BSD-2-Clause */
/* What the soak test shares with its kernel. */
#ifndef NVM_SOAK_H
#define NVM_SOAK_H

#include "nvm/layout.h"

enum {
    SOAK_BLOCKS = 4, /* of the drive for each thread, */
    SOAK_PLACES = 2, /* and of the buffer */
    SOAK_BLOCK_BYTES = 512,
};

struct soak_totals {
    nvm_u64 reads;
    nvm_u64 writes;
    nvm_u64 wrong; /* reads with a wrong byte */
};

struct soak_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer;
    nvm_u64 completions; /* one for each place */
    nvm_u64 totals;
    nvm_u64 seed;
    nvm_u32 threads;
    nvm_u32 commands; /* for each thread, at least */
};

#endif /* NVM_SOAK_H */
