/* SPDX-License-Identifier: BSD-2-Clause */
/* How the CPU simulator describes a memory operation to the race detector. */
#ifndef NVM_DETAIL_ACCESS_H
#define NVM_DETAIL_ACCESS_H

enum nvm_access {
    NVM_ACCESS_READ, /* not atomic, like the next */
    NVM_ACCESS_WRITE,
    NVM_ACCESS_LOAD, /* relaxed, like the next two */
    NVM_ACCESS_STORE,
    NVM_ACCESS_UPDATE,
    NVM_ACCESS_ACQUIRE,
    NVM_ACCESS_FENCE,
    NVM_ACCESS_SYSTEM_FENCE,
    NVM_ACCESS_BLOCK_ACQUIRE, /* orders only among a block's threads, like the next */
    NVM_ACCESS_BLOCK_FENCE,
};

#endif /* NVM_DETAIL_ACCESS_H */
