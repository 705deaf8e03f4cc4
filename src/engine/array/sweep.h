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
};

struct nvm_sweep_params {
    struct nvm_array array;
    nvm_u64 order; /* a list of slots, into which the range below points; or 0 for all in turn */
    nvm_u32 op;
    nvm_u32 threads; /* whole warps */
    nvm_u32 first_slot;
    nvm_u32 end_slot;
};

#endif /* NVM_SWEEP_H */
