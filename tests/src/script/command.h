/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the test kernel that sends commands of its own. */
#ifndef NVM_TEST_COMMAND_H
#define NVM_TEST_COMMAND_H

#include "nvm/layout.h"

struct command_job {
    struct nvm_completion completion;
    nvm_u64 offset;
    nvm_u32 bytes;
    nvm_u32 opcode;
    nvm_u32 dwords[4]; /* 10 to 13 */
    nvm_u32 code;      /* the results */
    nvm_u32 status;
};

struct command_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer;
    nvm_u64 jobs; /* a command_job for each thread */
    nvm_u64 count;
};

#endif /* NVM_TEST_COMMAND_H */
