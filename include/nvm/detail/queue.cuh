// SPDX-License-Identifier: BSD-2-Clause
// One queue pair of a drive: where its parts are, and how it reports a failure.
#pragma once

#include "nvm/detail/group.cuh"

namespace nvm {
namespace detail {

constexpr u32 kFlush = 0x00;
constexpr u32 kWrite = 0x01;
constexpr u32 kRead = 0x02;

constexpr u32 kNoId = 0xffff;
constexpr u64 kInUse = 1ull << 63;

// A status word: an nvm_code, with the NVMe status above it.
NVM_FN u32 drive_error(u32 nvme_status) { return NVM_DRIVE_ERROR | nvme_status << 8; }

#ifdef NVM_DIRECT_ONLY
constexpr u32 kCompiledOut = NVM_FLAG_STAGED | NVM_FLAG_ORDERING_READ | NVM_FLAG_POISON;
#else
constexpr u32 kCompiledOut = 0;
#endif

struct Queue {
    const nvm_drive& drive;
    u32 index;

    NVM_FN bool has(nvm_drive_flag flag) const { return drive.flags & flag & ~kCompiledOut; }

    NVM_FN u64 state() const { return drive.states + index * sizeof(nvm_queue_state); }
    NVM_FN u64 tickets() const { return NVM_AT(state(), nvm_queue_state, tickets); }
    NVM_FN u64 published() const { return NVM_AT(state(), nvm_queue_state, published); }
    NVM_FN u64 reaper() const { return NVM_AT(state(), nvm_queue_state, reaper); }
    NVM_FN u64 stop_flag() const { return NVM_AT(state(), nvm_queue_state, stopped); }
    NVM_FN u32 stopped() const { return load32(stop_flag()); }

    // Where the holder of `ticket` will find its id.
    NVM_FN u64 free_id(u32 ticket) const {
        const u32 slot = index * drive.sq_entries + (ticket & (drive.sq_entries - 1));
        return drive.free_ids + u64{slot} * sizeof(u64);
    }

    // An id's number among those of all queues.
    NVM_FN u64 serial(u32 id) const { return index * drive.ids + id; }
    NVM_FN u64 record(u32 id) const { return drive.records + serial(id) * sizeof(nvm_record); }

    NVM_FN u64 bounce_offset(u32 id) const {
        return serial(id) << (drive.command_shift + drive.block_shift);
    }

    NVM_FN u64 sq_entry(u32 ticket) const {
        return drive.sq + u64{index} * drive.sq_stride + (ticket & (drive.sq_entries - 1)) * 64;
    }

    // The last word of completion number `position`: id, phase and status. One load gets all three
    // untorn, and acquires the data that the drive wrote before them.
    NVM_FN u32 load_completion(u32 position) const {
        const u32 offset = (position & (drive.cq_entries - 1)) * 16 + 12;
        return acquire32_system(drive.cq + u64{index} * drive.cq_stride + offset);
    }

    // The phase is 1 on the ring's first lap, and flips on each.
    NVM_FN bool is_new(u32 completion, u32 position) const {
        return (completion >> 16 & 1) == !(position & drive.cq_entries);
    }

    // Both doorbells move from `previous` to `position`, for one thread at a time. The caller has
    // fenced at system scope.
    NVM_FN void ring_sq(u32 previous, u32 position) const {
        ring_doorbell(0, NVM_AT(state(), nvm_queue_state, sq_rung), drive.sq_entries - 1, previous,
                      position);
    }

    NVM_FN void ring_cq(u32 previous, u32 position) const {
        ring_doorbell(1, NVM_AT(state(), nvm_queue_state, cq_rung), drive.cq_entries - 1, previous,
                      position);
    }

    // Counts a failure, and keeps the first one's detail for the host.
    NVM_FN void report(u32 status, u32 id, u32 opcode, u64 block) const {
        if (fetch_add64(NVM_AT(drive.failure, nvm_failure, count), 1)) return;
        nvm_failure& first = *reinterpret_cast<nvm_failure*>(drive.failure);
        first.block = block;
        first.status = status;
        first.queue = index;
        first.id = id;
        first.opcode = opcode;
    }

    // The same, for the command in flight under `id`.
    NVM_FN void report_command(u32 status, u32 id) const {
        report(status, id, load32(NVM_AT(record(id), nvm_record, opcode)),
               load64(NVM_AT(record(id), nvm_record, block)));
    }

    // Ends every wait on the drive. Each queue has its own flag, so that polling it is cheap.
    NVM_FN void stop(u32 code) const {
        NVM_NO_UNROLL
        for (u32 i = 0; i < drive.queues; ++i) compare_swap32(Queue{drive, i}.stop_flag(), 0, code);
    }

    NVM_FN void report_and_stop(u32 code, u32 id) const {
        report(code, id, 0, 0);
        stop(code);
    }

private:
    NVM_FN void ring_doorbell(u32 which, u64 shadow, u32 mask, u32 previous, u32 position) const {
        const u64 doorbell = drive.doorbells + u64{2 * index + which} * drive.doorbell_stride;
        const bool in_order = ring(doorbell, position & mask, shadow, previous & mask);
        // This value must reach the drive before the next ringer's, who may start as soon as our
        // caller hands over.
        fence_system();
        if (!in_order) report_and_stop(NVM_INTERNAL, kNoId);
    }
};

// Paces one lane's polling, and decides when a late wait is lost.
//
// A GPU can be switched to another process for longer than any timeout, and a thread can compute
// for as long. So being late only starts a grace, which is counted in polls rather than in time:
// enough of them to reap a full queue one entry at a time. And where the controller is a thread of
// the host's process, that may have been stopped; so there the host has the last word.
struct Patience {
    u32 polls = 0;
    u32 late_polls = 0;

    // Naps grow with the square root of the time waited, which keeps them a small part of it.
    NVM_FN void rest() {
        if (polls < 1024) ++polls;
        nap(late_polls ? 50000 : polls * 16);
    }

    NVM_FN bool expired(const nvm_drive& drive, u64 since) {
        late_polls = now_ns() > since + drive.timeout_ns ? late_polls + 1 : 0;
        if (late_polls <= drive.ids + 1024) return false;
        if (!drive.verdict) return true;
        const u32 verdict = load32_system(drive.verdict);
        if (verdict == NVM_VERDICT_NONE) store32_system(drive.verdict, NVM_VERDICT_ASKED);
        return verdict == NVM_VERDICT_LATE;
    }
};

}  // namespace detail
}  // namespace nvm
