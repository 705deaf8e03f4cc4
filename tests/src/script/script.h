/* SPDX-License-Identifier: BSD-2-Clause */
/* What the tests share with the kernel that follows their scripts. */
#ifndef NVM_SCRIPT_H
#define NVM_SCRIPT_H

#include "nvm/layout.h"

enum script_action {
    SCRIPT_NOTHING = 0,
    SCRIPT_READ,
    SCRIPT_WRITE,
    SCRIPT_FLUSH,
    SCRIPT_SUBMIT_READ,
    SCRIPT_SUBMIT_WRITE,
    SCRIPT_SUBMIT_FLUSH,
    SCRIPT_SUBMIT_NULL, /* a read with no completion */
    SCRIPT_WAIT,
    SCRIPT_POLL, /* loop on test(), then wait */
    SCRIPT_IDLE, /* for `offset` nanoseconds */
    SCRIPT_TRAP,
    SCRIPT_DRIVE_READ, /* in a block that has a BlockQueue, a read that goes past that */
};

struct script_step {
    nvm_u64 block;
    nvm_u64 offset;
    nvm_u32 action;
    nvm_u32 blocks;
    nvm_u32 target; /* the step of this thread that a wait is for */
    /* The rest is the kernel's, and is set when the step's request has ended. */
    nvm_u32 ended;
    nvm_u32 code;
    nvm_u32 nvme;
    nvm_u64 checksum; /* of a read's data, as the thread saw it at that moment */
    struct nvm_completion completion;
    nvm_u64 request[4];
};

struct script_params {
    struct nvm_drive drive;
    struct nvm_buffer buffer;
    nvm_u64 steps; /* `length` for each thread */
    nvm_u32 threads;
    nvm_u32 length;
};

#endif /* NVM_SCRIPT_H */
