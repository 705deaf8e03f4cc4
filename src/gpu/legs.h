/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that only rings a doorbell. */
#ifndef NVM_LEGS_H
#define NVM_LEGS_H

#include "nvm/layout.h"

struct nvm_ring_params {
    nvm_u64 doorbell;
};

#endif /* NVM_LEGS_H */
