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

// Compares tickets or completion numbers, which wrap.
NVM_FN bool precedes(u32 a, u32 b) { return static_cast<int>(a - b) < 0; }

#ifdef NVM_DIRECT_ONLY
constexpr u32 kCompiledOut =
    NVM_FLAG_STAGED | NVM_FLAG_ORDERING_READ | NVM_FLAG_POISON | NVM_FLAG_STRIPED;
#else
constexpr u32 kCompiledOut = 0;
#endif

NVM_FN bool is_striped(const nvm_drive& drive) {
    return drive.flags & NVM_FLAG_STRIPED & ~kCompiledOut;
}

NVM_FN u32 count_members(const nvm_drive& drive) { return kCompiledOut ? 1 : drive.members; }

struct Queue {
    const nvm_drive& drive;
    u32 index;

    NVM_FN bool has(nvm_drive_flag flag) const { return drive.flags & flag & ~kCompiledOut; }

    // The host wrote these before the launch, and they never change.
    NVM_FN u64 lead() const { return drive.leads + here(index) * sizeof(nvm_lead); }
    NVM_FN u32 member() const {
        return is_striped(drive) ? load_word(NVM_AT(lead(), nvm_lead, member)) : 0;
    }
    NVM_FN u32 nsid() const {
        return is_striped(drive) ? load_word(NVM_AT(lead(), nvm_lead, nsid)) : drive.nsid;
    }

    NVM_FN u64 state() const { return drive.states + here(index) * sizeof(nvm_queue_state); }
    NVM_FN u64 tickets() const { return NVM_AT(state(), nvm_queue_state, tickets); }
    NVM_FN u64 told() const { return NVM_AT(state(), nvm_queue_state, told); }
    NVM_FN u64 reaper() const { return NVM_AT(state(), nvm_queue_state, reaper); }
    NVM_FN u64 stop_flag() const { return NVM_AT(state(), nvm_queue_state, stopped); }
    NVM_FN u32 stopped() const { return load32(stop_flag()); }

    // Where the holder of `ticket` will find its id.
    NVM_FN u64 free_id(u32 ticket) const {
        const u32 slot = here(index) * drive.sq_entries + (ticket & (drive.sq_entries - 1));
        return drive.free_ids + u64{slot} * sizeof(u64);
    }

    // The word that holds the mark of `ticket`.
    NVM_FN u64 marks(u32 ticket) const {
        return drive.marks +
               (here(index) * drive.mark_bits + (ticket & (drive.mark_bits - 1))) / 32 * 4;
    }

    // An id's number among those of all queues.
    NVM_FN u64 serial(u32 id) const { return here(index) * drive.ids + id; }
    NVM_FN u64 record(u32 id) const { return drive.records + serial(id) * sizeof(nvm_record); }

    NVM_FN u64 bounce_offset(u32 id) const {
        return serial(id) << (drive.command_shift + drive.block_shift);
    }

    NVM_FN u64 sq_entry(u32 ticket) const {
        return drive.sq + u64{here(index)} * drive.sq_stride +
               (ticket & (drive.sq_entries - 1)) * 64;
    }

    // The last word of completion number `position`: id, phase and status. One load gets all three
    // untorn, and acquires the data that the drive wrote before them.
    NVM_FN u32 load_completion(u32 position) const {
        const u32 offset = (position & (drive.cq_entries - 1)) * 16 + 12;
        return acquire32_system(drive.cq + u64{here(index)} * drive.cq_stride + offset);
    }

    // The phase is 1 on the ring's first lap, and flips on each.
    NVM_FN bool is_new(u32 completion, u32 position) const {
        return (completion >> 16 & 1) == !(position & drive.cq_entries);
    }

    // Moves the doorbells on from `before`, the value of told(), and ends the caller's turn.
    NVM_FN void tell(u64 before, u32 commands, u32 completions) const {
        // Entries, PRP lists and data must be where the drive reads them, completions must have
        // been read, and the last turn's values sent, before ours are.
        fence_system();
        bool in_order = true;
        if (commands != static_cast<u32>(before)) {
            in_order = ring_doorbell(0, NVM_AT(state(), nvm_queue_state, sq_rung),
                                     drive.sq_entries - 1, static_cast<u32>(before), commands);
        }
        if (completions != before >> 32) {
            in_order &= ring_doorbell(1, NVM_AT(state(), nvm_queue_state, cq_rung),
                                      drive.cq_entries - 1, before >> 32, completions);
        }
        // These values must reach the drive before those of the next turn.
        fence_system();
        store64(told(), u64{completions} << 32 | commands);
        if (!in_order) report_and_stop(NVM_INTERNAL, kNoId);
    }

    // Counts a failure, and keeps the first one's detail for the host.
    NVM_FN void report(u32 status, u32 id, u32 opcode, u64 block) const {
        if (!is_first_failure(status, id)) return;
        store32(NVM_AT(here(drive.failure), nvm_failure, opcode), opcode);
        store64(NVM_AT(here(drive.failure), nvm_failure, block), block);
    }

    // The same, for the command in flight under `id`.
    NVM_FN void report_command(u32 status, u32 id) const {
        if (!is_first_failure(status, id)) return;
        store32(NVM_AT(here(drive.failure), nvm_failure, opcode),
                load32(NVM_AT(record(id), nvm_record, opcode)));
        store64(NVM_AT(here(drive.failure), nvm_failure, block),
                load64(NVM_AT(record(id), nvm_record, block)));
    }

    // Ends every wait on the drive. Each queue has its own flag, so that polling it is cheap.
    NVM_FN void stop(u32 code) const {
        NVM_NO_UNROLL
        for (u32 i = 0; i < drive.queues; ++i) compare_swap32(Queue{drive, i}.stop_flag(), 0, code);
    }

    NVM_FN void report_and_stop(u32 code, u32 id) const {
        is_first_failure(code, id);
        stop(code);
    }

private:
    NVM_FN bool is_first_failure(u32 status, u32 id) const {
        const u64 failure = here(drive.failure);
        add64(NVM_AT(failure, nvm_failure, count), 1);
        if (compare_swap32(NVM_AT(failure, nvm_failure, status), 0, status)) return false;
        store32(NVM_AT(failure, nvm_failure, queue), index);
        store32(NVM_AT(failure, nvm_failure, id), id);
        return true;
    }

    NVM_FN bool ring_doorbell(u32 which, u64 shadow, u32 mask, u32 previous, u32 position) const {
        const u64 doorbell =
            is_striped(drive)
                ? load_word(NVM_AT(lead(), nvm_lead, doorbells[which]))
                : drive.doorbells + u64{2 * here(index) + which} * drive.doorbell_stride;
        return ring(doorbell, position & mask, shadow, previous & mask);
    }
};

// Deadlines count ticks of about a millisecond, which fit one register for 52 days.
constexpr u32 kTickShift = 20;
NVM_FN u32 now_ticks() { return static_cast<u32>(now_ns() >> kTickShift); }

// Paces one lane's polling, and decides when a late wait is lost.
//
// A GPU can be switched to another process for longer than any timeout, and a thread can compute
// for as long. So being late only starts a grace, which is counted in polls rather than in time:
// enough of them to reap a full queue one entry at a time. And where the controller is a thread of
// the host's process, that may have been stopped; so there the host has the last word.
struct Patience {
    // Up to kLate it counts polls, and beyond that the polls of the grace.
    static constexpr u32 kLate = 1024;
    u32 polls = 0;

    NVM_FN bool is_late() const { return polls > kLate; }
    NVM_FN void forgive() { polls = polls < kLate ? polls : kLate; }

    // Naps grow with the square root of the time waited, which keeps them a small part of it.
    // `ahead` completions are due before ours, and no queue delivers them faster than this.
    NVM_FN void rest(u32 ahead = 0) {
        if (polls < kLate) ++polls;
        nap(is_late() ? 50000 : polls * 8 + (ahead < 4096 ? ahead : 4096) * 8);
    }

    NVM_FN bool expired(const nvm_drive& drive, u32 since) {
        // Both ends were rounded down, and so was the timeout.
        if (now_ticks() - since <= (drive.timeout_ns >> kTickShift) + 1) {
            forgive();
            return false;
        }
        polls = (is_late() ? polls : kLate) + 1;
        if (polls <= kLate + drive.ids + 1024) return false;
        if (!drive.verdict) return true;
        const u32 verdict = load32_system(drive.verdict);
        if (verdict == NVM_VERDICT_NONE) store32_system(drive.verdict, NVM_VERDICT_ASKED);
        return verdict == NVM_VERDICT_LATE;
    }
};

}  // namespace detail
}  // namespace nvm
