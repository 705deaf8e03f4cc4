// SPDX-License-Identifier: BSD-2-Clause
// When emu-gpu completes a command, and what befalls it on the way.
#pragma once

#include "nvm/detail/pattern.cuh"
#include "walk.cuh"

namespace emu {

// No driver uses this id.
constexpr u32 kStrayId = 0xffff;

// Stops the whole controller. `why` is a field of nvm_emu_control.
NVM_FN void fail(const nvm_emu& emu, u64 why) {
    store32_system(why, 1);
    store32_system(NVM_AT(emu.counters, nvm_emu_counters, order), NVM_EMU_LEAVE);
}

// Sets when each of `count` commands that were just fetched may complete. `random` is the lane's.
NVM_FN void set_due(const nvm_emu& emu, Group warp, u32 count, u64 random,
                    nvm_emu_command& command) {
    u64 start = now_ns();
    if (emu.interval) {
        const u64 next_slot = NVM_AT(emu.counters, nvm_emu_counters, next_slot);
        const u64 epoch = load64(NVM_AT(emu.counters, nvm_emu_counters, epoch));
        u64 slot = 0;
        if (warp.is_leader()) {
            raise64(next_slot, start > epoch ? (start - epoch) * 256 : 0);
            slot = fetch_add64(next_slot, count * emu.interval);
        }
        start = epoch + (warp.shfl_leader(slot) + (lane() + 1) * emu.interval) / 256;
    }
    const bool slow = random < emu.tail_threshold;
    command.due =
        start + (slow ? emu.tail_ns : emu.latency_ns) + multiply_high(mix(random), emu.jitter_ns);
    command.marks = slow || emu.jitter_ns ? NVM_EMU_OUT_OF_TURN : 0;
}

// Applies the fault keys to `count` commands that were just fetched. Returns whether this lane's
// will complete.
NVM_FN bool inject(const nvm_emu& emu, Group warp, u32 count, nvm_emu_command& command) {
    const nvm_emu_faults& faults = emu.faults;
    if (!faults.any) return lane() < count;
    const u64 fetched = NVM_AT(emu.counters, nvm_emu_counters, fetched);
    const u64 number =
        warp.shfl_leader(warp.is_leader() ? fetch_add64(fetched, count) : 0) + lane() + 1;
    if (lane() >= count) return false;
    if (number == faults.vanish) fail(emu, NVM_AT(emu.control, nvm_emu_control, gone));
    if (number == faults.fatal) fail(emu, NVM_AT(emu.control, nvm_emu_control, fatal));
    if (number == faults.stray) command.header |= kStrayId << 16;
    if (number == faults.lose) command.marks |= NVM_EMU_LOSE;
    if (number == faults.late) {
        command.due += faults.lateness_ns;
        command.marks |= NVM_EMU_OUT_OF_TURN;
    }
    return number != faults.drop && number != faults.fatal && number != faults.vanish;
}

}  // namespace emu
