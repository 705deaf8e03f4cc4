// SPDX-License-Identifier: BSD-2-Clause
// Moving lines between an array's cache and the drive.
//
// An errand is what a thread does with a slot whose gate it has closed. It waits for the drive and
// for nothing else, so it ends, and so does every wait for a gate. A prefetch leaves its request
// parked in the slot, where whoever next needs the line or the slot adopts it.
#pragma once

#include "nvm/detail/cache.cuh"

namespace nvm {
namespace detail {

struct RequestWords {
    static constexpr u32 kCount = sizeof(Request) / sizeof(u64);
    u64 words[kCount];
};
static_assert(sizeof(RequestWords) == sizeof(Request) &&
                  sizeof(Request) <= sizeof(nvm_array_errand::request),
              "a request must fit its slot's record");

NVM_FN u32 status_word(Status status) { return status.code() | status.nvme() << 8; }
NVM_FN bool stops_drive(u32 status) { return (status & 0xff) >= NVM_TIMEOUT; }

struct Errand {
    enum Kind : u32 {
        kNone,
        kFill,   // read a line, with a pin held
        kPark,   // start reading one, and leave
        kBlank,  // no transfer: the caller will write all of the line, with a pin held
        kAdopt,  // wait for a parked read
        kClean,  // write a line back
        kRetry,  // the same, for one that is stuck
    };
    Kind kind = kNone;
    u32 slot = 0;

    // These two take a slot whose gate was `gate`, unless that has changed.
    NVM_FN bool adopt(Cache cache, u32 at, u32 gate) {
        return take(cache, kAdopt, at, gate, gate & ~NVM_GATE_PARKED);
    }

    NVM_FN bool clean(Cache cache, u32 at, u32 gate) {
        return take(cache, gate & NVM_GATE_STUCK ? kRetry : kClean, at, gate,
                    gate | NVM_GATE_CLOSED);
    }

    NVM_FN bool writes() const { return kind >= kClean; }

    // Does every member's errand, and returns this one's status. Each gate is then open or parked,
    // but for that of a blank line, which needs end().
    NVM_FN u32 run(Cache cache, Group all) const {
        return all.where(kind) ? call(cache.array.copy, all.lanes, kind, slot) : u32{NVM_OK};
    }

    // Opens the gate.
    NVM_FN void end(Cache cache, u32 status) const {
        int change = -NVM_GATE_CLOSED;
        if (stops_drive(status)) compare_swap32(cache.stop_flag(), 0, status);
        if (writes()) {
            if (kind == kRetry) change -= NVM_GATE_STUCK;
            change += status ? NVM_GATE_STUCK : -NVM_GATE_DIRTY;
            if (!status) add64(NVM_AT(cache.tally(), nvm_array_counts, write_backs), 1);
            if (status) exchange64(cache.failed_write(), status);
        } else if (status) {
            if (kind == kBlank) change -= NVM_GATE_DIRTY;
            store_word(NVM_AT(cache.errand(slot), nvm_array_errand, status), status);
            add64(cache.tag(here(slot)), -kArriving);
        } else {
            // Releases the data to those who peek at the tag, and to those who wait at the gate.
            fence();
            add64(cache.tag(here(slot)), kValid - kArriving);
        }
        // Releases the tag, the status and the stop flag to the slot's next user. With a pin held
        // and good data none is needed: the pin keeps the slot, and its release has a fence.
        if (status || (kind != kFill && kind != kBlank)) fence();
        fetch_add32(cache.gate(slot), change);
    }

private:
    // The queue's code is long, so a kernel has it once and not at each access. A pointer to the
    // kernel's parameter would make every thread copy that; the host has left a copy in memory.
    static NVM_CALLED u32 call(u64 array, u32 lanes, Kind kind, u32 slot) {
        return Errand{kind, slot}.perform({*reinterpret_cast<const nvm_array*>(array)}, {lanes});
    }

    NVM_FN u32 perform(Cache cache, Group all) const {
        // A drive that has stopped may yet write the slots of its reads, so none is used again.
        u32 status = kind && kind != kAdopt ? load32(cache.stop_flag()) : 0;
        RequestWords request = recast<RequestWords>(Request());
        if (kind && kind != kBlank && !status) request = begin(cache);
        if (kind == kPark && !status) park(cache, request);

        const bool waits = kind && kind != kBlank && kind != kPark && !status;
        if (const u32 waiting = all.where(waits)) {
            // The idle lanes wait for another's request, since those who wait share the copying.
            const u32 source = waits ? lane() : lowest_one(waiting);
            NVM_UNROLL
            for (u64& word : request.words) word = all.from(source, word);
            // What its owner knows of the request must hold for them,
            all.sync();
            Request own = recast<Request>(request);
            const u32 result = status_word(nvm::wait(cache.array.drive, own));
            // and they must be done with its completion before the slot is another's.
            all.sync();
            if (waits) status = result;
        }
        if (waits || status) end(cache, status);
        return status;
    }

    NVM_FN bool take(Cache cache, Kind wanted, u32 at, u32 gate, u32 taken) {
        if (compare_swap32(cache.gate(at), gate, taken) != gate) return false;
        // Acquires the parked request, or the data of all who have written the line.
        fence_acquire();
        kind = wanted;
        slot = at;
        return true;
    }

    NVM_FN RequestWords begin(Cache cache) const {
        const nvm_array& array = cache.array;
        if (kind == kAdopt) {
            RequestWords request;
            const u64 words = NVM_AT(cache.errand(slot), nvm_array_errand, request);
            NVM_UNROLL
            for (u32 i = 0; i < RequestWords::kCount; ++i) {
                request.words[i] = load_word(words + i * sizeof(u64));
            }
            return request;
        }
        // The first and last lines may reach past the array, into what is not ours to write.
        const u32 block_shift = array.drive.block_shift;
        const u32 shift = array.line_shift - block_shift;
        const u64 start = array.base_block + (load64(cache.tag(here(slot))) >> kLineShift << shift);
        const u64 block = start < array.first_block ? array.first_block : start;
        const u32 blocks = smaller(start + (1u << shift), array.end_block) - block;
        const u64 offset = (u64{slot} << array.line_shift) + ((block - start) << block_shift);
        Completion* completion = reinterpret_cast<Completion*>(cache.errand(slot));
        return recast<RequestWords>(
            writes() ? submit_write(array.drive, block, blocks, array.slots, offset, completion)
                     : submit_read(array.drive, block, blocks, array.slots, offset, completion));
    }

    NVM_FN void park(Cache cache, const RequestWords& request) const {
        const u64 words = NVM_AT(cache.errand(slot), nvm_array_errand, request);
        NVM_UNROLL
        for (u32 i = 0; i < RequestWords::kCount; ++i) {
            store_word(words + i * sizeof(u64), request.words[i]);
        }
        // Releases the request to whoever adopts it.
        fence();
        fetch_add32(cache.gate(slot), NVM_GATE_PARKED);
    }
};

// Paces a group that can only wait for other threads' errands.
struct Backoff {
    u32 naps = 0;

    NVM_FN void rest_unless(bool busy) {
        naps = busy ? 0 : smaller(naps + 1, 256u);
        if (!busy) nap(naps * 64);
    }
};

// Ends the parked reads of every `stride`-th slot from `slot` to `end`, and if it `cleans`, writes
// the dirty ones back. Returns this lane's first failure to do that.
NVM_FN u32 sweep(Cache cache, Group all, u32 slot, u32 end, u32 stride, bool cleans) {
    u32 failure = NVM_OK;
    for (Backoff backoff; all.where(slot < end);) {
        Errand errand;
        bool done = slot < end;
        // Acquires the end of another thread's write-back, which a flush must follow.
        const u32 gate = done ? acquire32(cache.gate(slot)) : 0;
        if (gate & NVM_GATE_PARKED) {
            done = errand.adopt(cache, slot, gate);
        } else if (cleans && gate & NVM_GATE_DIRTY) {
            done = !(gate & (NVM_GATE_CLOSED | NVM_GATE_PINS)) && errand.clean(cache, slot, gate);
        }
        const u32 status = errand.run(cache, all);
        if (errand.writes() && !failure) failure = status;
        if (done) slot += stride;
        backoff.rest_unless(all.where(done));
    }
    return failure;
}

}  // namespace detail
}  // namespace nvm
