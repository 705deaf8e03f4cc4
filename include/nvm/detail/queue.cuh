// SPDX-License-Identifier: BSD-2-Clause
// One queue pair of a drive: where its parts are, and how it reports a failure.
#pragma once

#include "nvm/detail/bounce.cuh"
#include "nvm/detail/views.cuh"

namespace nvm {
namespace detail {

// NVMe opcodes.
constexpr u32 kFlush = 0x00;
constexpr u32 kWrite = 0x01;
constexpr u32 kRead = 0x02;

// The low bits of every opcode say which way its data goes.
constexpr u32 kToDrive = 1;
constexpr u32 kFromDrive = 2;

constexpr u32 kNoCid = 0xffff;
constexpr u64 kInUse = 1ull << 63;

// A status word: an nvm_code, with the NVMe status above it.
NVM_FN u32 drive_error(u32 nvme_status) { return NVM_DRIVE_ERROR | nvme_status << 8; }

// Compares tickets or completion numbers, which wrap.
NVM_FN bool precedes(u32 a, u32 b) { return static_cast<int>(a - b) < 0; }

// The library adds NVM_MAPPED_ONLY to NVM_DIRECT_ONLY for its own kernels on a file's extents.
#ifdef NVM_MAPPED_ONLY
constexpr bool kIsAlwaysMapped = true;
#else
constexpr bool kIsAlwaysMapped = false;
#endif

#ifdef NVM_DIRECT_ONLY
constexpr u32 kCompiledOut = NVM_FLAG_STAGED | NVM_FLAG_ORDERING_READ | NVM_FLAG_POISON |
                             NVM_FLAG_STRIPED | (kIsAlwaysMapped ? 0 : NVM_FLAG_MAPPED);
#elif defined(NVM_STAGED_ONLY)
// The library's own kernels on one staged drive. They take a third less time to compile.
constexpr u32 kCompiledOut = NVM_FLAG_ORDERING_READ | NVM_FLAG_STRIPED | NVM_FLAG_MAPPED;
#else
constexpr u32 kCompiledOut = 0;
#endif

NVM_FN bool is_striped(DriveView drive) { return drive.flags() & NVM_FLAG_STRIPED & ~kCompiledOut; }

NVM_FN bool is_mapped(DriveView drive) {
    return kIsAlwaysMapped || drive.flags() & NVM_FLAG_MAPPED & ~kCompiledOut;
}

// Whether commands are split at the ends of units. An I/O boundary is only advice, which
// NVM_DIRECT_ONLY ignores.
NVM_FN bool has_units(DriveView drive) {
    return !kCompiledOut && drive.flags() & (NVM_FLAG_STRIPED | NVM_FLAG_BOUNDARY);
}

NVM_FN u32 count_members(DriveView drive) { return kCompiledOut ? 1 : drive.members(); }

// A row is one queue of each member.
NVM_FN u32 count_rows(DriveView drive) {
    return kCompiledOut ? drive.queues() : drive.member_queues();
}

// The fields of a CQE's dword 3.
NVM_FN u32 cqe_cid(u32 cqe) { return cqe & 0xffff; }
NVM_FN u32 cqe_phase(u32 cqe) { return cqe >> 16 & 1; }
NVM_FN u32 cqe_status(u32 cqe) { return cqe >> 17; }

// What is the same of a queue pair at every scope. scope.cuh adds the state of the protocol.
struct Queue {
    DriveView drive;
    u32 index;
    // Flags that the drive is known not to have here, so that their code is left out.
    u32 absent = kCompiledOut;

    NVM_FN bool has(nvm_drive_flag flag) const { return drive.flags() & flag & ~absent; }

    // The host wrote the routes before the launch, and they never change.
    NVM_FN u64 route() const { return drive.routes() + no_hoist(index) * sizeof(nvm_queue_route); }
    NVM_FN u32 member() const {
        return is_striped(drive) ? load_word(NVM_AT(route(), nvm_queue_route, member)) : 0;
    }
    NVM_FN u32 nsid() const {
        return is_striped(drive) ? load_word(NVM_AT(route(), nvm_queue_route, nsid)) : drive.nsid();
    }

    NVM_FN u64 state() const { return drive.states() + no_hoist(index) * sizeof(nvm_queue_state); }
    NVM_FN u64 stop_flag() const { return NVM_AT(state(), nvm_queue_state, stopped); }
    NVM_FN u32 stopped() const { return load32(stop_flag()); }

    // A CID's index in the arrays that have an element for every CID of every queue.
    NVM_FN u64 serial(u32 cid) const { return no_hoist(index) * drive.cids() + cid; }
    NVM_FN u64 record(u32 cid) const { return drive.records() + serial(cid) * sizeof(nvm_record); }

    NVM_FN u64 bounce_offset(u32 cid) const {
        return serial(cid) << (drive.command_shift() + drive.block_shift());
    }

    NVM_FN u64 sqe(u32 ticket) const {
        return drive.sq() + u64{no_hoist(index)} * drive.sq_stride() +
               (ticket & (drive.sq_entries() - 1)) * 64;
    }

    NVM_FN u64 cqe(u32 position) const {
        return drive.cq() + u64{no_hoist(index)} * drive.cq_stride() +
               (position & (drive.cq_entries() - 1)) * 16;
    }

    // Dword 3 of CQE number `position`. One load gets the CID, phase and status untorn, and
    // acquires the data that the drive wrote before them.
    NVM_FN u32 load_cqe(u32 position) const { return acquire32_system(cqe(position) + 12); }

    // The SQ slot that the drive was to fetch next, when it wrote that CQE.
    NVM_FN u32 load_sq_head(u32 position) const {
        return load32_system(cqe(position) + 8) & 0xffff;
    }

    // The phase is 1 on the ring's first lap, and flips on each.
    NVM_FN bool is_new(u32 cqe, u32 position) const {
        return cqe_phase(cqe) == !(position & drive.cq_entries());
    }

    // Rings the SQ and CQ doorbells that differ from `before`, the doorbell shadow's value. Returns
    // whether they had that value, which only the CPU simulator checks.
    NVM_FN bool store_doorbells(u64 before, u32 commands, u32 completions) const {
        bool in_order = true;
        if (commands != static_cast<u32>(before)) {
            in_order = ring_doorbell(0, NVM_AT(state(), nvm_queue_state, sq_rung),
                                     drive.sq_entries() - 1, static_cast<u32>(before), commands);
        }
        if (completions != before >> 32) {
            in_order &= ring_doorbell(1, NVM_AT(state(), nvm_queue_state, cq_rung),
                                      drive.cq_entries() - 1, before >> 32, completions);
        }
        return in_order;
    }

    // Counts a failure, and keeps the first one's detail for the host.
    NVM_FN void report(u32 status, u32 cid, u32 opcode, u64 lba) const {
        if (!is_first_failure(status, cid)) return;
        store32(NVM_AT(drive.failure(), nvm_failure, opcode), opcode);
        store64(NVM_AT(drive.failure(), nvm_failure, lba), lba);
    }

    // Like report(), with the opcode and LBA of the command in flight under `cid`.
    NVM_FN void report_command(u32 status, u32 cid) const {
        if (!is_first_failure(status, cid)) return;
        store32(NVM_AT(drive.failure(), nvm_failure, opcode),
                load32(NVM_AT(record(cid), nvm_record, opcode)));
        store64(NVM_AT(drive.failure(), nvm_failure, lba),
                load64(NVM_AT(record(cid), nvm_record, lba)));
    }

    // Ends every wait on the drive. Each queue has its own flag, so that polling it is cheap.
    NVM_FN void stop(u32 code) const {
        NVM_NO_UNROLL
        for (u32 i = 0; i < drive.queues(); ++i)
            compare_swap32(Queue{drive, i}.stop_flag(), 0, code);
    }

    NVM_FN void report_and_stop(u32 code, u32 cid) const {
        is_first_failure(code, cid);
        stop(code);
    }

private:
    NVM_FN bool is_first_failure(u32 status, u32 cid) const {
        const u64 failure = drive.failure();
        add64(NVM_AT(failure, nvm_failure, count), 1);
        if (compare_swap32(NVM_AT(failure, nvm_failure, status), 0, status)) return false;
        store32(NVM_AT(failure, nvm_failure, queue), index);
        store32(NVM_AT(failure, nvm_failure, cid), cid);
        return true;
    }

    NVM_FN bool ring_doorbell(u32 which, u64 last_value, u32 mask, u32 previous,
                              u32 position) const {
        const u64 doorbell =
            is_striped(drive)
                ? load_word(NVM_AT(route(), nvm_queue_route, doorbells[which]))
                : drive.doorbells() + u64{2 * no_hoist(index) + which} * drive.doorbell_stride();
        return ring(doorbell, position & mask, last_value, previous & mask);
    }
};

// Deadlines count ticks of about a millisecond, which fit one signed register for 26 days.
constexpr u32 kTickShift = 20;
NVM_FN u32 now_ticks() { return static_cast<u32>(now_ns() >> kTickShift); }

// The tick from which a command's timeout counts. For a flush that is in the future, since it may
// have a whole write cache to move.
NVM_FN u32 timeout_start(DriveView drive, u32 opcode) {
    if (opcode != kFlush) return now_ticks();
    const u64 extra = (NVM_FLUSH_TIMEOUTS - 1) * ((drive.timeout_ns() >> kTickShift) + 1);
    return now_ticks() + static_cast<u32>(min<u64>(extra, 1u << 30));
}

// One lane's backoff, and the decision that its wait has timed out.
//
// A GPU can be switched to another process for longer than any timeout, and a thread can compute
// for as long. So a passed deadline only starts a grace period, counted in polls rather than in
// time: enough of them to reap a full queue one CQE at a time. Where the controller is a thread of
// the host's process, that process may have been stopped, so the host must confirm the timeout.
struct Deadline {
    // `polls` stops at kLate before the deadline. Above kLate it counts the grace period.
    static constexpr u32 kLate = 1024;
    u32 polls = 0;

    NVM_FN bool is_late() const { return polls > kLate; }
    NVM_FN void cancel_grace() { polls = polls < kLate ? polls : kLate; }

    // Sleeps grow with the square root of the time waited, which keeps them a small part of it.
    // `ahead` completions are due before ours, and no queue delivers them faster than this.
    NVM_FN void back_off(u32 ahead = 0) {
        if (polls < kLate) ++polls;
        sleep_ns(is_late() ? 50000 : polls * 8 + min(ahead, 2048u) * 16);
    }

    NVM_FN bool expired(DriveView drive, u32 since) {
        // Both ends were rounded down, and so was the timeout.
        const int allowed = min<u64>((drive.timeout_ns() >> kTickShift) + 1, 0x7fffffff);
        if (static_cast<int>(now_ticks() - since) <= allowed) {
            cancel_grace();
            return false;
        }
        polls = (is_late() ? polls : kLate) + 1;
        if (polls <= kLate + drive.cids() + 1024) return false;
        if (!drive.timeout_ack()) return true;
        const u32 timeout_ack = load32_system(drive.timeout_ack());
        if (timeout_ack == NVM_TIMEOUT_ACK_NONE)
            store32_system(drive.timeout_ack(), NVM_TIMEOUT_ACK_REQUESTED);
        return timeout_ack == NVM_TIMEOUT_ACK_CONFIRMED;
    }
};

}  // namespace detail
}  // namespace nvm
