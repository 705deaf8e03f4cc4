// SPDX-License-Identifier: BSD-2-Clause
// Reads each member's block 0. A failure reaches the host by itself, and the host looks at the
// data.
#include "nvm/device.cuh"
#include "probe.h"

NVM_KERNEL(nvm_probe, nvm_probe_params, params) {
    const nvm::Drive& drive = params.drive;
    const nvm_u64 member = nvm::detail::thread_index();
    if (member >= drive.members) return;
    nvm::read(drive, member << drive.unit_shift, 1, params.buffer, member << drive.block_shift);
}
