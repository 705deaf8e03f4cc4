// SPDX-License-Identifier: BSD-2-Clause
// Each thread sends one command of its own, and waits for it.
#include "command.h"
#include "nvm/device.cuh"

NVM_KERNEL(nvm_send_commands, command_params, params) {
    if (nvm::detail::thread_index() >= params.count) return;
    command_job& job = reinterpret_cast<command_job*>(params.jobs)[nvm::detail::thread_index()];
    nvm::Command command;
    command.opcode = static_cast<unsigned char>(job.opcode);
    command.cdw10 = job.dwords[0];
    command.cdw11 = job.dwords[1];
    command.cdw12 = job.dwords[2];
    command.cdw13 = job.dwords[3];
    nvm::Request request = job.bytes ? nvm::submit_command(params.drive, command, params.buffer,
                                                           job.offset, job.bytes, &job.completion)
                                     : nvm::submit_command(params.drive, command, &job.completion);
    const nvm::Status status = nvm::wait(params.drive, request);
    job.code = status.code();
    job.status = status.nvme();
}
