/* SPDX-License-Identifier: BSD-2-Clause */
/* A script of calls on an array of 32-bit items, for each thread. */
#ifndef NVM_PLAYER_H
#define NVM_PLAYER_H

#include "nvm/array_layout.h"

enum array_call {
    ARRAY_NOTHING = 0,
    ARRAY_GET = 1,
    ARRAY_SET = 2,
    ARRAY_READ = 3,
    ARRAY_WRITE = 4,
    ARRAY_PREFETCH = 5,
    ARRAY_FLUSH = 6,
    ARRAY_FOR_EACH = 7,   /* the whole warp must have the same step */
    ARRAY_GET_TRIPLE = 8, /* an item of 12 bytes, whose number is `first` */
    ARRAY_PREAD = 9, /* from byte `first`, to all of the items but their first byte and last two */
    ARRAY_ADD = 10,  /* the item is added, and replaced by the old value */
    ARRAY_ADD_DOUBLE =
        11, /* the same with the item's value, to the double whose number is `first` */
};

struct array_step {
    nvm_u64 first;
    nvm_u64 place; /* of its items in the memory */
    nvm_u32 count;
    nvm_u32 call;
    nvm_u32 status; /* the result: a code, and the NVMe status above it */
    nvm_u32 reserved;
};

struct array_params {
    struct nvm_array array;
    nvm_u64 steps; /* each thread's in turn */
    nvm_u64 memory;
    nvm_u32 threads; /* whole warps */
    nvm_u32 length;  /* of every script */
};

#endif /* NVM_PLAYER_H */
