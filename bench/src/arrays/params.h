/* SPDX-License-Identifier: BSD-2-Clause */
/* What the host tells the kernels that measure arrays. */
#ifndef NVM_ARRAY_PARAMS_H
#define NVM_ARRAY_PARAMS_H

#include "nvm/array_layout.h"

/* Adds up 64-bit words. */
struct scan_params {
    struct nvm_array array;
    nvm_u64 memory; /* what the plain kernel reads in its place */
    nvm_u64 words;
    nvm_u64 span;  /* the words of one warp; those past the last start again */
    nvm_u64 total; /* where the sum goes */
    nvm_u32 threads;
    nvm_u32 reserved;
};

/* Reads the first word of lines that no thread has read before. */
struct miss_params {
    struct nvm_array array;
    nvm_u64 first; /* how many lines earlier launches have used */
    nvm_u64 wrong; /* counts words that were not the test pattern */
    nvm_u32 threads;
    nvm_u32 rounds;
};

/* One level of a breadth-first search. */
struct search_params {
    struct nvm_array edges;
    nvm_u64 memory; /* the edges, for the plain kernel */
    nvm_u64 offsets;
    nvm_u64 levels;
    nvm_u64 grew;
    nvm_u32 first; /* the vertices of this launch, from a multiple of 32 */
    nvm_u32 end;
    nvm_u32 level;
    nvm_u32 vertices;
};

#endif /* NVM_ARRAY_PARAMS_H */
