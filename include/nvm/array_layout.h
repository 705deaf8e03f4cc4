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
    nvm_u64 hits;   /* accesses that found their line cached, or on its way */
    nvm_u64 misses; /* lines that were brought in, by an access or a prefetch, or read in place */
    nvm_u64 evictions;   /* lines that made room for those */
    nvm_u64 write_backs; /* dirty lines that reached the drive */
};

enum {
    NVM_ARRAY_WAYS = 8,             /* the associativity: slots per set */
    NVM_ARRAY_GHOSTS = 7,           /* lines that a set remembers without caching them */
    NVM_ARRAY_COUNTER_SHARDS = 512, /* one nvm_array_counts per multiprocessor */
    NVM_ARRAY_LINE_BITS = 40,       /* of a line's number */
};

/* A slot's line state is a reader-writer lock: these flags, above the pin count. */
enum nvm_array_line_state {
    NVM_LINE_PINS = (1 << 27) - 1,
    NVM_LINE_LOCKED = 1 << 27,      /* one thread has the slot to itself */
    NVM_LINE_PREFETCHING = 1 << 28, /* locked by a prefetch, which any thread may adopt */
    NVM_LINE_DIRTY = 1 << 29,
    NVM_LINE_WRITE_FAILED = 1 << 30, /* its last write-back failed */
};

/* One set of the set-associative cache. All zeros is an empty set. */
struct nvm_array_set {
    nvm_u64 tags[NVM_ARRAY_WAYS];
    nvm_u32 states[NVM_ARRAY_WAYS];
    nvm_u32 set_lock; /* insertions << 4 | clock hand << 1 | 1 during an insertion */
    /* Lines that were lately read in place: a hash << 16 | the dwords read so far. */
    nvm_u32 ghosts[NVM_ARRAY_GHOSTS];
};

/* A slot's fill or write-back in flight. */
struct nvm_array_line_io {
    struct nvm_completion completion;
    nvm_u64 request[5]; /* the nvm::Request of a prefetch that is yet to be adopted */
    nvm_u64 status;     /* of a read that failed */
};

/* What has gone wrong. After a launch the host clears all but the first field. */
struct nvm_array_fault {
    nvm_u64 failed_write; /* the status of a write-back that failed since the last flush, or 0 */
    nvm_u32 stopped;      /* the nvm_code that stopped the drive, or 0 */
    nvm_u32 code;         /* why the first refused access was refused; the rest describe it */
    nvm_u64 first;        /* its first index; for NVM_DRIVE_ERROR, the write-back's status */
    nvm_u64 count;
    nvm_u64 item_bytes;
};

/* A range of a drive, and its cache. Lines count from the one that holds its first byte. */
struct nvm_array {
    nvm_u64 bytes; /* public: the length */
    struct nvm_drive drive;
    struct nvm_buffer slots;
    nvm_u64 copy;           /* of this structure, in global memory */
    nvm_u64 sets;           /* nvm_array_set[set_count] */
    nvm_u64 line_ios;       /* an nvm_array_line_io for each slot */
    nvm_u64 counter_shards; /* nvm_array_counts[NVM_ARRAY_COUNTER_SHARDS] */
    nvm_u64 fault;          /* an nvm_array_fault */
    nvm_u64 reciprocal;     /* (2^64 - 1) / set_count */
    nvm_u64 base_block;     /* where line 0 starts */
    nvm_u64 first_block;    /* no transfer goes outside these two */
    nvm_u64 end_block;
    nvm_u32 set_count;
    nvm_u32 start;      /* the first byte's place in line 0 */
    nvm_u32 line_shift; /* a line is 2^line_shift bytes */
    nvm_u32 writable;
};

#endif /* NVM_ARRAY_LAYOUT_H */
