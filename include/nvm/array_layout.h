/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * What the host library and <nvm/array.cuh> share. Only nvm_array_counts and the fields marked
 * "public" are interface.
 */
#ifndef NVM_ARRAY_LAYOUT_H
#define NVM_ARRAY_LAYOUT_H

#include "nvm/layout.h"

/* What a cache has done since it was made. */
struct nvm_array_counts {
    nvm_u64 hits;        /* accesses that found their line cached, or on its way */
    nvm_u64 misses;      /* lines that were brought in, by an access or a prefetch */
    nvm_u64 evictions;   /* lines that made room for those */
    nvm_u64 write_backs; /* dirty lines that reached the drive */
};

enum {
    NVM_ARRAY_WAYS = 8,       /* the slots that a line may be in */
    NVM_ARRAY_TALLIES = 512,  /* copies of the counts, so that each multiprocessor has its own */
    NVM_ARRAY_LINE_BITS = 40, /* of a line's number */
};

/* A gate is its slot's lock: these flags, above the number of pins. */
enum nvm_array_gate {
    NVM_GATE_PINS = (1 << 27) - 1,
    NVM_GATE_CLOSED = 1 << 27, /* one thread has the slot to itself */
    NVM_GATE_PARKED = 1 << 28, /* closed by a prefetch, whose read any thread may take over */
    NVM_GATE_DIRTY = 1 << 29,
    NVM_GATE_STUCK = 1 << 30, /* its last write-back failed */
};

/* The slots that some lines compete for. Zeros are an empty set. */
struct nvm_array_set {
    nvm_u64 tags[NVM_ARRAY_WAYS];
    nvm_u32 gates[NVM_ARRAY_WAYS];
    nvm_u32 turn; /* insertions << 4 | the clock's hand << 1 | 1 during an insertion */
    nvm_u32 padding[7];
};

/* A slot's transfer. */
struct nvm_array_errand {
    struct nvm_completion completion;
    nvm_u64 request[5]; /* the nvm::Request, while it is parked */
    nvm_u64 status;     /* of a read that failed */
};

/* What has gone wrong. After a launch the host clears all but the first field. */
struct nvm_array_fault {
    nvm_u64 failed_write; /* the status of a write-back that failed since the last flush, or 0 */
    nvm_u32 stopped;      /* the nvm_code that stopped the drive, or 0 */
    nvm_u32 code;         /* that of the first access that was refused, which the rest describe */
    nvm_u64 first;        /* or with NVM_DRIVE_ERROR, the failed_write that a flush took */
    nvm_u64 count;
    nvm_u64 item_bytes;
};

/* A range of a drive, and its cache. Lines count from the one that holds its first byte. */
struct nvm_array {
    nvm_u64 bytes; /* public: the length */
    struct nvm_drive drive;
    struct nvm_buffer slots;
    nvm_u64 copy;        /* of this structure, in global memory */
    nvm_u64 sets;        /* nvm_array_set[set_count] */
    nvm_u64 errands;     /* an nvm_array_errand for each slot */
    nvm_u64 tallies;     /* nvm_array_counts[NVM_ARRAY_TALLIES] */
    nvm_u64 fault;       /* an nvm_array_fault */
    nvm_u64 reciprocal;  /* (2^64 - 1) / set_count */
    nvm_u64 base_block;  /* where line 0 starts */
    nvm_u64 first_block; /* no transfer goes outside these two */
    nvm_u64 end_block;
    nvm_u32 set_count;
    nvm_u32 start;      /* the first byte's place in line 0 */
    nvm_u32 line_shift; /* a line is 2^line_shift bytes */
    nvm_u32 writable;
};

#endif /* NVM_ARRAY_LAYOUT_H */
