// SPDX-License-Identifier: BSD-2-Clause
// Reads block 0. A failure reaches the host by itself, and the host looks at the data.
#include "nvm/device.cuh"
#include "probe.h"

NVM_KERNEL(nvm_probe, nvm_probe_params, params) {
    if (nvm::detail::thread_index() == 0) nvm::read(params.drive, 0, 1, params.buffer, 0);
}
