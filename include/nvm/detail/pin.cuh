// SPDX-License-Identifier: BSD-2-Clause
// Pinning lines, for writes and for reads whose seqlock read failed. Lanes that arrive together go
// in rounds, with one leader for each line that they want. In a round a leader:
//
//  1. Looks the line up. It pins the line if that is cached or on its way, or else makes room.
//  2. Runs the line I/O that this needs, if any, together with the other leaders.
//  3. If its pinned slot is unlocked, lets its lanes copy, and unpins.
//
// No step waits for another thread; a leader that is held up tries again in the next round. A pin
// lasts until the slot's line I/O ends and the bytes are copied, and never while a caller's code
// runs. So every chain of waits ends at the drive, however few the slots.
#pragma once

#include "nvm/detail/bypass.cuh"
#include "nvm/detail/replace.cuh"

namespace nvm {
namespace detail {

// A lane that gets no slot idles through the round's line I/O, so it first retries this often.
constexpr u32 kLookupsPerRound = 4;

enum class Intent : u32 { kRead, kWrite, kOverwrite };

// Every lane of `all` must make the same calls, even one that wants no line.
class PinGuard {
public:
    NVM_FN PinGuard(Group all, bool wanted, u64 line, Intent intent)
        : line_(line),
          peers_(match_any_sync(all.lanes, wanted ? line : ~0ull)),
          intent_(intent),
          stage_(wanted ? kLookup : kDone) {}

    NVM_FN bool is_over(Group all) const { return !all.ballot(stage_ != kDone); }
    NVM_FN u32 status() const { return status_; }
    NVM_FN u32 slot() const { return slot_; }

    // Steps 1 and 2. Returns whether this lane may now use slot(). leave() must follow.
    NVM_FN bool enter(Cache cache, Group all) {
        line_io_ = {};
        NVM_NO_UNROLL
        for (u32 attempts = 0; attempts < kLookupsPerRound; ++attempts) {
            if (!all.ballot(is_leader() && stage_ == kLookup && !line_io_.kind && look_up(cache)))
                break;
        }
        if (is_leader() && stage_ == kPinned) poll(cache);
        note(cache, line_io_.run(cache, all));

        const u32 leader = lowest_one(peers_);
        const u32 news = all.shfl(leader, stage_ | status_ << kStageBits);
        slot_ = all.shfl(leader, slot_);
        stage_ = static_cast<Stage>(news & ((1u << kStageBits) - 1));
        status_ = news >> kStageBits;
        backoff_.sleep_unless(all.ballot(line_io_.kind || is_ready()));
        // What a leader has acquired must hold for all who copy.
        all.sync();
        return is_ready();
    }

    // The end of step 3.
    NVM_FN void leave(Cache cache, Group all) {
        // A leader's fences must cover every copy.
        all.sync();
        if (!is_ready()) return;
        if (is_leader()) {
            if (stage_ == kBlank) LineIo{LineIo::kBlank, slot_}.end(cache, NVM_OK);
            unpin(cache);
        }
        stage_ = kDone;
    }

private:
    enum Stage : u32 { kDone, kLookup, kPinned, kReady, kBlank };
    static constexpr u32 kStageBits = 3;

    NVM_FN bool is_leader() const { return !(peers_ & lanes_below()); }
    NVM_FN bool is_ready() const { return stage_ >= kReady; }

    NVM_FN void unpin(Cache cache) const {
        // Releases what was written, and puts what was read before the slot's next line I/O.
        fence();
        fetch_add32(cache.state(slot_), ~0u);
    }

    NVM_FN void fail(u32 status) {
        status_ = status;
        stage_ = kDone;
    }

    // Returns whether to retry at once.
    NVM_FN bool look_up(Cache cache) {
        const SetSnapshot set(cache, line_);
        if (!set.found) {
            const LineIo::Kind kind =
                intent_ == Intent::kOverwrite ? LineIo::kBlank : LineIo::kFill;
            return set.make_room(cache, line_, kind, line_io_);
        }
        slot_ = set.slot;
        version_ = version_of(set.found);
        stage_ = kPinned;
        fetch_add32(cache.state(slot_), 1);
        return false;
    }

    // A pin keeps the slot from being locked again, so all who wait for a read get its result.
    NVM_FN void poll(Cache cache) {
        // Acquires the tag, the data and the status of the slot's last line I/O.
        const u32 state = acquire32(cache.state(slot_));
        if (state & NVM_LINE_PREFETCHING) line_io_.adopt(cache, slot_, state);
        if (state & NVM_LINE_LOCKED) return;
        const u64 tag = load64(cache.tag(no_hoist(slot_)));
        if (tag >> kLineShift != line_ || version_of(tag) != version_) {
            // The slot was taken between the lookup and the pin.
            unpin(cache);
            stage_ = kLookup;
        } else if (is_empty(tag)) {
            fail(load_word(NVM_AT(cache.line_io(slot_), nvm_array_line_io, status)));
            unpin(cache);
        } else {
            cache.mark_used(slot_, tag);
            admit(cache, kReady, state, count_ones(peers_));
        }
    }

    NVM_FN void admit(Cache cache, Stage stage, u32 state, u32 hits) {
        // Before the write, so that a flush by any of our lanes afterwards must see it.
        if (intent_ != Intent::kRead && !(state & NVM_LINE_DIRTY)) {
            set_bits32(cache.state(slot_), NVM_LINE_DIRTY);
        }
        cache.count_hits(hits);
        stage_ = stage;
    }

    NVM_FN void note(Cache cache, u32 status) {
        if (line_io_.kind == LineIo::kFill || line_io_.kind == LineIo::kBlank) {
            slot_ = line_io_.slot;
            const bool blank = line_io_.kind == LineIo::kBlank;
            if (!status) {
                admit(cache, blank ? kBlank : kReady, blank ? NVM_LINE_DIRTY : 0,
                      count_ones(peers_) - 1);
                return;
            }
            fail(status);
            unpin(cache);
        } else if (line_io_.writes() && status) {
            // Another slot may still be freed, unless every write-back in the set has failed.
            if (line_io_.kind == LineIo::kRetry || stops_drive(status)) fail(status);
        }
    }

    u64 line_;
    u32 peers_;
    Intent intent_;
    Stage stage_;
    u32 status_ = NVM_OK;
    u32 slot_ = 0;
    u32 version_ = 0;
    Backoff backoff_;
    // Running it passes its address, which keeps the whole guard in local memory. Registers that
    // held the guard would count on top of the queue's.
    LineIo line_io_;
};

// Starts reading each lane's lines from `line` to `end`, where there is room.
NVM_FN void prefetch_lines(Cache cache, Group all, u64 line, u64 end) {
    for (; all.ballot(line < end); ++line) {
        const u32 peers = match_any_sync(all.lanes, line < end ? line : ~0ull);
        bool attempts = line < end && !(peers & lanes_below());
        LineIo line_io;
        NVM_NO_UNROLL
        for (u32 i = 0; i < kLookupsPerRound && all.ballot(attempts); ++i) {
            if (!attempts) continue;
            const SetSnapshot set(cache, line);
            // A line in the page cache can be had as quickly later, so it is not worth an eviction.
            const bool is_wanted =
                !set.found &&
                (set.empty || !find_in_place(cache, line << cache.array.line_shift(), 1));
            attempts = is_wanted && set.make_room(cache, line, LineIo::kPrefetch, line_io);
        }
        // Only a drive that has stopped can fail it.
        if (line_io.run(cache, all)) end = 0;
    }
}

}  // namespace detail
}  // namespace nvm
