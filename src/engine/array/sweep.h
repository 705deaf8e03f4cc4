/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that sweeps an array's cache. */
#ifndef NVM_SWEEP_H
#define NVM_SWEEP_H

#include "nvm/array_layout.h"

enum nvm_sweep_op {
    NVM_SWEEP_DRAIN = 0,      /* end the prefetches that nobody waited for */
    NVM_SWEEP_WRITE_BACK = 1, /* write dirty lines back */
    NVM_SWEEP_FLUSH = 2,      /* flush the drive */
    NVM_SWEEP_DISCARD = 3,    /* drain, and then empty the slots whose lines are clean */
    NVM_SWEEP_LIST = 4,       /* fill an nvm_dirty_list, for a write by list */
    NVM_SWEEP_MARK_CLEAN = 5, /* that write has succeeded */
};

/* The array's own bytes in one dirty line. */
struct nvm_dirty_line {
    nvm_u64 offset; /* on the drive */
    nvm_u64 bytes;
    nvm_u64 place; /* in the slots' memory */
};

/* An nvm_dirty_line for each of `count` follows. */
struct nvm_dirty_list {
    nvm_u32 next_slot; /* all slots before it have been looked at */
    nvm_u32 count;
};

struct nvm_sweep_params {
    struct nvm_array array;
    nvm_u64 order; /* a list of slots, into which the range below points; or 0 for all in turn */
    nvm_u64 dirty; /* an nvm_dirty_list, with room for `enough_lines` and a line for each thread */
    nvm_u64 enough_lines;
    nvm_u32 op;
    nvm_u32 threads; /* whole warps */
    nvm_u32 first_slot;
    nvm_u32 end_slot;
};

#endif /* NVM_SWEEP_H */
