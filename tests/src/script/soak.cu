// SPDX-License-Identifier: BSD-2-Clause
// The soak on queues that all threads share.
#include "soak.cuh"

NVM_KERNEL(nvm_soak, soak_params, p) { soak::run(p, p.drive); }
