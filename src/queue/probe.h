/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernel that proves a path. */
#ifndef NVM_PROBE_H
#define NVM_PROBE_H

#include "nvm/layout.h"

struct nvm_probe_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer;
};

#endif /* NVM_PROBE_H */
