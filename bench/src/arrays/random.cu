// SPDX-License-Identifier: BSD-2-Clause
// Adds up an array by indexing it at random.
#include "scan.cuh"

NVM_KERNEL(nvm_scan_random, scan_params, p) {
    nvm::detail::add_up_at_random(nvm::Array<unsigned>(p.array), p);
}
