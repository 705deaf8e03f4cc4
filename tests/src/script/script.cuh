// SPDX-License-Identifier: BSD-2-Clause
// Each thread follows its own script through the public calls, so the scripts decide how lanes
// diverge.
#pragma once

#include "nvm/device.cuh"
#include "script.h"

namespace script {

using nvm::detail::u32;
using nvm::detail::u64;

template <class Source>
NVM_FN nvm::RequestOf<Source>& request(const Source&, script_step& step) {
    static_assert(sizeof(nvm::RequestOf<Source>) <= sizeof step.request,
                  "a step keeps its request");
    return *reinterpret_cast<nvm::RequestOf<Source>*>(step.request);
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

template <class Source>
NVM_FN void perform(const script_params& p, const Source& source, script_step& s,
                    script_step& target) {
    switch (s.action) {
        case SCRIPT_READ:
            return end(p, s, nvm::read(source, s.block, s.blocks, p.buffer, s.offset));
        case SCRIPT_WRITE:
            return end(p, s, nvm::write(source, s.block, s.blocks, p.buffer, s.offset));
        case SCRIPT_FLUSH:
            return end(p, s, nvm::flush(source));
        case SCRIPT_SUBMIT_READ:
        case SCRIPT_SUBMIT_NULL:
            request(source, s) =
                nvm::submit_read(source, s.block, s.blocks, p.buffer, s.offset,
                                 s.action == SCRIPT_SUBMIT_NULL ? nullptr : &s.completion);
            return;
        case SCRIPT_SUBMIT_WRITE:
            request(source, s) =
                nvm::submit_write(source, s.block, s.blocks, p.buffer, s.offset, &s.completion);
            return;
        case SCRIPT_SUBMIT_FLUSH:
            request(source, s) = nvm::submit_flush(source, &s.completion);
            return;
        case SCRIPT_POLL:
        case SCRIPT_WAIT:
            while (s.action == SCRIPT_POLL && !nvm::test(source, request(source, target))) {
            }
            return end(p, target, nvm::wait(source, request(source, target)));
        case SCRIPT_DRIVE_READ:
            if constexpr (decltype(nvm::detail::own_queue(source))::kIsBlock)
                end(p, s, nvm::read(p.drive, s.block, s.blocks, p.buffer, s.offset));
            return;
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

// `source` is the drive or a BlockQueue.
template <class Source>
NVM_FN void follow(const script_params& p, const Source& source) {
    const u64 thread = nvm::detail::thread_index();
    if (thread >= p.threads) return;
    script_step* steps = reinterpret_cast<script_step*>(p.steps) + thread * p.length;
    for (u32 i = 0; i < p.length; ++i) perform(p, source, steps[i], steps[steps[i].target]);
}

}  // namespace script
