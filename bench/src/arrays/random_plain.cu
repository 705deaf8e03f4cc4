// SPDX-License-Identifier: BSD-2-Clause
// Adds up GPU memory by indexing it at random.
#include "scan.cuh"

NVM_KERNEL(nvm_scan_random_plain, scan_params, p) {
    nvm::detail::add_up_at_random(reinterpret_cast<const unsigned*>(p.memory), p);
}
