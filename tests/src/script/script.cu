// SPDX-License-Identifier: BSD-2-Clause
// Each thread follows its own script through the public calls, so the scripts decide how lanes
// diverge.
#include "nvm/device.cuh"
#include "script.h"

namespace script {

using nvm::detail::u32;
using nvm::detail::u64;

static_assert(sizeof(nvm::Request) <= sizeof(script_step::request), "a step keeps its request");

NVM_FN nvm::Request& request(script_step& step) {
    return *reinterpret_cast<nvm::Request*>(step.request);
}

NVM_FN void end(const script_params& p, script_step& step, nvm::Status status) {
    step.ended = 1;
    step.code = status.code();
    step.nvme = status.nvme();
    if (!status.ok() || (step.action != SCRIPT_READ && step.action != SCRIPT_SUBMIT_READ)) return;
    const u64 data = p.buffer.data + step.offset;
    u64 checksum = 0;
    for (u64 i = 0; i < u64{step.blocks} << p.drive.block_shift >> 3; ++i) {
        checksum = checksum * 31 + nvm::detail::load_word(data + 8 * i);
    }
    step.checksum = checksum;
}

NVM_FN void perform(const script_params& p, script_step& s, script_step& target) {
    switch (s.action) {
        case SCRIPT_READ:
            return end(p, s, nvm::read(p.drive, s.block, s.blocks, p.buffer, s.offset));
        case SCRIPT_WRITE:
            return end(p, s, nvm::write(p.drive, s.block, s.blocks, p.buffer, s.offset));
        case SCRIPT_FLUSH:
            return end(p, s, nvm::flush(p.drive));
        case SCRIPT_SUBMIT_READ:
        case SCRIPT_SUBMIT_NULL:
            request(s) = nvm::submit_read(p.drive, s.block, s.blocks, p.buffer, s.offset,
                                          s.action == SCRIPT_SUBMIT_NULL ? nullptr : &s.completion);
            return;
        case SCRIPT_SUBMIT_WRITE:
            request(s) =
                nvm::submit_write(p.drive, s.block, s.blocks, p.buffer, s.offset, &s.completion);
            return;
        case SCRIPT_SUBMIT_FLUSH:
            request(s) = nvm::submit_flush(p.drive, &s.completion);
            return;
        case SCRIPT_POLL:
        case SCRIPT_WAIT:
            while (s.action == SCRIPT_POLL && !nvm::test(p.drive, request(target))) {
            }
            return end(p, target, nvm::wait(p.drive, request(target)));
        case SCRIPT_TRAP:
            return nvm::detail::trap();
        case SCRIPT_IDLE:
            for (const u64 start = nvm::detail::now_ns();
                 nvm::detail::now_ns() < start + s.offset;) {
                nvm::detail::sleep_ns(1000);
            }
            return;
    }
}

}  // namespace script

NVM_KERNEL(nvm_script, script_params, params) {
    const nvm_u64 thread = nvm::detail::thread_index();
    if (thread >= params.threads) return;
    script_step* steps = reinterpret_cast<script_step*>(params.steps) + thread * params.length;
    for (nvm_u32 i = 0; i < params.length; ++i) {
        script::perform(params, steps[i], steps[steps[i].target]);
    }
}
