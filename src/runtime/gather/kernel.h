/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that gathers rows into a caller's memory. */
#ifndef NVM_GATHER_H
#define NVM_GATHER_H

#include "nvm/array_layout.h"

/* What went wrong in one gather. It is in host memory, which a gather that succeeds never touches.
 */
struct nvm_gather_fault {
    nvm_u64 bad_indices; /* not zero if any index named no row; the next two describe one */
    nvm_u64 position;
    nvm_u64 index;
    nvm_u64
        failed_reads; /* not zero if any read failed; without a cache, the next two describe one */
    nvm_u64 lba;
    nvm_u64 nvme_status; /* or 0, if it was not the drive that failed it */
};

/* How far a launch has come. Its last warp sets both to zero again. */
struct nvm_gather_progress {
    nvm_u64 pieces; /* that warps have taken */
    nvm_u64 warps;  /* that have found none left */
};

/* A piece is one read: as much of a row's blocks as fits a slot. */
struct nvm_gather_params {
    struct nvm_drive drive;
    struct nvm_buffer slots; /* one for each thread */
    nvm_u64 slot_bytes;      /* a whole number of blocks */
    nvm_u64 offset;          /* of the first row on the drive */
    nvm_u64 row_bytes;
    nvm_u64 rows;
    nvm_u64 row_pieces;  /* the most that a row has */
    nvm_u64 first_piece; /* the launch's share of them: each index has that many */
    nvm_u64 end_piece;
    nvm_u64 indices; /* 0 stands for one index, of the first row */
    nvm_u64 index_stride;
    nvm_u32 index_bytes;
    nvm_u32 index_signed;
    nvm_u64 out;
    nvm_u64 out_stride;
    nvm_u64 warps;
    nvm_u64 progress;
    nvm_u64 fault;
};

/* With a cache a piece is a row's part of one line, and the drive and the slots are the array's. */
struct nvm_gather_cached_params {
    struct nvm_gather_params gather;
    struct nvm_array array;
};

#endif /* NVM_GATHER_H */
