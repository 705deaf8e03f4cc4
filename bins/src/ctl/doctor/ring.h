/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that only rings a doorbell. */
#ifndef NVM_RING_H
#define NVM_RING_H

#include "nvm/layout.h"

struct nvm_ring_params {
    nvm_u64 doorbell;
};

#endif /* NVM_RING_H */
