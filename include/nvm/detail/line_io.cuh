// SPDX-License-Identifier: BSD-2-Clause
// Moving lines between an array's cache and the drive.
//
// A line I/O is a fill or a write-back, by the thread that has locked the slot. It waits only for
// the drive, so it ends, and so does every wait for a locked slot. A prefetch detaches: it leaves
// its request in the slot, and the next thread to need the line or the slot adopts it.
#pragma once

#include "nvm/detail/cache.cuh"

namespace nvm {
namespace detail {

struct RequestWords {
    static constexpr u32 kCount = sizeof(Request) / sizeof(u64);
    u64 words[kCount];
};
static_assert(sizeof(RequestWords) == sizeof(Request) &&
                  sizeof(Request) <= sizeof(nvm_array_line_io::request),
              "a request must fit its slot's record");

NVM_FN u32 status_word(Status status) { return status.code() | status.nvme() << 8; }
NVM_FN bool stops_drive(u32 status) { return (status & 0xff) >= NVM_TIMEOUT; }

struct LineIo {
    enum Kind : u32 {
        kNone,
        kFill,       // read a line, with a pin held
        kPrefetch,   // start reading one, and leave
        kBlank,      // no transfer: the caller will write all of the line, with a pin held
        kAdopt,      // wait for a prefetch's read
        kWriteBack,  // write a line back
        kRetry,      // write back a line whose last write-back failed
    };
    Kind kind = kNone;
    u32 slot = 0;

    // adopt() and clean() take slot `at`, unless its line state is no longer `state`.
    NVM_FN bool adopt(Cache cache, u32 at, u32 state) {
        return take(cache, kAdopt, at, state, state & ~NVM_LINE_PREFETCHING);
    }

    NVM_FN bool clean(Cache cache, u32 at, u32 state) {
        return take(cache, state & NVM_LINE_WRITE_FAILED ? kRetry : kWriteBack, at, state,
                    state | NVM_LINE_LOCKED);
    }

    NVM_FN bool writes() const { return kind >= kWriteBack; }

    // Runs every lane's line I/O, and returns this lane's status. Each slot is then unlocked or
    // prefetching, except a blank line's, which needs end().
    NVM_FN u32 run(Cache cache, Group all) const {
        if (!all.ballot(kind)) return NVM_OK;
        return call(cache.array.copy(), all.lanes, LocalPointer<const LineIo>(this));
    }

    // Unlocks the slot.
    NVM_FN void end(Cache cache, u32 status) const {
        int change = -NVM_LINE_LOCKED;
        if (stops_drive(status)) compare_swap32(cache.stop_flag(), 0, status);
        if (writes()) {
            if (kind == kRetry) change -= NVM_LINE_WRITE_FAILED;
            change += status ? NVM_LINE_WRITE_FAILED : -NVM_LINE_DIRTY;
            if (!status) add64(NVM_AT(cache.counter_shard(), nvm_array_counts, write_backs), 1);
            if (status) exchange64(cache.failed_write(), status);
        } else if (status) {
            if (kind == kBlank) change -= NVM_LINE_DIRTY;
            store_word(NVM_AT(cache.line_io(slot), nvm_array_line_io, status), status);
            add64(cache.tag(no_hoist(slot)), -kArriving);
        } else {
            // Releases the data to seqlock readers, and to threads that wait for the unlock.
            fence();
            add64(cache.tag(no_hoist(slot)), kValid - kArriving);
        }
        // Releases the tag, the status and the stop flag to the slot's next user. With a pin held
        // and good data none is needed: the pin keeps the slot, and its release has a fence.
        if (status || (kind != kFill && kind != kBlank)) fence();
        fetch_add32(cache.state(slot), change);
    }

private:
    // The queue's code is long, so a kernel has it once and not at each access. A pointer to the
    // kernel's parameter would make every thread copy that; the host has left a copy in memory.
    static NVM_CALLED u32 call(u64 array, u32 lanes, LocalPointer<const LineIo> line_io) {
        return line_io->perform({*reinterpret_cast<const nvm_array*>(array)}, {lanes});
    }

    NVM_FN u32 perform(Cache cache, Group all) const {
        // A drive that has stopped may yet write the slots of its reads, so none is used again.
        u32 status = kind && kind != kAdopt ? load32(cache.stop_flag()) : 0;
        RequestWords request = recast<RequestWords>(Request());
        const bool is_copied =
            copy_in_place(cache, all, (kind == kFill || kind == kPrefetch) && !status);
        const bool has_command = kind && kind != kBlank && !status && !is_copied;
        if (has_command) request = begin(cache);
        if (has_command && kind == kPrefetch) detach(cache, request);

        const bool waits = has_command && kind != kPrefetch;
        if (const u32 waiting = all.ballot(waits)) {
            // The idle lanes wait for another's request, since those who wait share the copying.
            const u32 source = waits ? lane() : lowest_one(waiting);
            NVM_UNROLL
            for (u64& word : request.words) word = all.shfl(source, word);
            // The owner's view of the request must be visible to the idle lanes,
            all.sync();
            Request own = recast<Request>(request);
            const u32 result = status_word(nvm::wait(cache.array.drive(), own));
            // and they must be done with its completion before the slot is another's.
            all.sync();
            if (waits) status = result;
        }
        if (waits || status || is_copied) end(cache, status);
        return status;
    }

    NVM_FN bool take(Cache cache, Kind wanted, u32 at, u32 state, u32 taken) {
        if (compare_swap32(cache.state(at), state, taken) != state) return false;
        // Acquires the prefetch's request, or the data of all who have written the line.
        fence_acquire();
        kind = wanted;
        slot = at;
        return true;
    }

    // The line's blocks, and their offset among the slots.
    struct Extent {
        u64 block;
        u32 blocks;
        u64 offset;
    };

    NVM_FN Extent extent(Cache cache) const {
        const ArrayView array = cache.array;
        // The first and last lines may reach past the array, into what is not ours to write.
        const u32 block_shift = array.drive().block_shift;
        const u32 shift = array.line_shift() - block_shift;
        const u64 start =
            array.base_block() + (load64(cache.tag(no_hoist(slot))) >> kLineShift << shift);
        const u64 block = start < array.first_block() ? array.first_block() : start;
        const u32 blocks = min(start + (1u << shift), array.end_block()) - block;
        return {block, blocks,
                (u64{slot} << array.line_shift()) + ((block - start) << block_shift)};
    }

    // Fills the lines that are pinned in the page cache, and returns whether this lane's was.
    NVM_FN bool copy_in_place(Cache cache, Group all, bool reads) const {
        const DriveView drive = cache.array.drive();
        if (!reads_in_place(drive)) return false;
        const Extent line = reads ? extent(cache) : Extent{};
        const u64 start = line.block << drive.block_shift();
        const u32 bytes = line.blocks << drive.block_shift();
        const u64 from = reads ? find_in_place(drive, start, start + bytes) : 0;
        copy_each(all, cache.array.slots().data() + line.offset, from, from ? bytes : 0);
        return from;
    }

    NVM_FN RequestWords begin(Cache cache) const {
        const ArrayView array = cache.array;
        if (kind == kAdopt) {
            RequestWords request;
            const u64 words = NVM_AT(cache.line_io(slot), nvm_array_line_io, request);
            NVM_UNROLL
            for (u32 i = 0; i < RequestWords::kCount; ++i) {
                request.words[i] = load_word(words + i * sizeof(u64));
            }
            return request;
        }
        const auto [block, blocks, offset] = extent(cache);
        Completion* completion = reinterpret_cast<Completion*>(cache.line_io(slot));
        const Transfer transfer = {writes() ? kWrite : kRead, blocks, block, offset, array.slots()};
        return recast<RequestWords>(Request(start(own_queue(array.drive()), transfer, completion)));
    }

    NVM_FN void detach(Cache cache, const RequestWords& request) const {
        const u64 words = NVM_AT(cache.line_io(slot), nvm_array_line_io, request);
        NVM_UNROLL
        for (u32 i = 0; i < RequestWords::kCount; ++i) {
            store_word(words + i * sizeof(u64), request.words[i]);
        }
        // Releases the request to whoever adopts it.
        fence();
        fetch_add32(cache.state(slot), NVM_LINE_PREFETCHING);
    }
};

// Paces a group that can only wait for other threads' line I/O.
struct Backoff {
    u32 sleeps = 0;

    NVM_FN void sleep_unless(bool busy) {
        sleeps = busy ? 0 : min(sleeps + 1, 256u);
        if (!busy) sleep_ns(sleeps * 64);
    }
};

// Ends the prefetches of every `stride`-th slot from `place` to `end`, and if it `cleans`, writes
// the dirty ones back. With an `order`, those are places in that list of slots. Returns this lane's
// first failure to write back.
NVM_FN u32 sweep(Cache cache, Group all, u32 place, u32 end, u32 stride, bool cleans,
                 u64 order = 0) {
    u32 failure = NVM_OK;
    for (Backoff backoff; all.ballot(place < end);) {
        LineIo line_io;
        bool done = place < end;
        const u32 slot = done && order ? load32(order + place * sizeof(u32)) : place;
        // Acquires the end of another thread's write-back, which a flush must follow.
        const u32 state = done ? acquire32(cache.state(slot)) : 0;
        if (state & NVM_LINE_PREFETCHING) {
            done = line_io.adopt(cache, slot, state);
        } else if (cleans && state & NVM_LINE_DIRTY) {
            done =
                !(state & (NVM_LINE_LOCKED | NVM_LINE_PINS)) && line_io.clean(cache, slot, state);
        }
        const u32 status = line_io.run(cache, all);
        if (line_io.writes() && !failure) failure = status;
        if (done) place += stride;
        backoff.sleep_unless(all.ballot(done));
    }
    return failure;
}

}  // namespace detail
}  // namespace nvm
