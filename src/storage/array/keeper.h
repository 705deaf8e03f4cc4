/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that does the host's work on an array's cache. */
#ifndef NVM_KEEPER_H
#define NVM_KEEPER_H

#include "nvm/array_layout.h"

enum nvm_chore {
    NVM_CHORE_SETTLE = 0, /* end the prefetches that nobody waited for */
    NVM_CHORE_CLEAN = 1,  /* write dirty lines back */
    NVM_CHORE_FLUSH = 2,  /* flush the drive */
};

struct nvm_keeper_params {
    struct nvm_array array;
    nvm_u32 chore;
    nvm_u32 threads; /* whole warps */
    nvm_u32 first_slot;
    nvm_u32 end_slot;
};

#endif /* NVM_KEEPER_H */
