// SPDX-License-Identifier: BSD-2-Clause
// Pinning lines, for writes and for reads that could not peek. Lanes that arrive together go in
// rounds, with one leader for each line that they want. In a round a leader:
//
//  1. Looks. It pins the line if that is cached or on its way, and otherwise makes room.
//  2. Runs the errand that it may have got, together with the other leaders.
//  3. If its pinned slot is open, lets its lanes copy, and unpins.
//
// No step waits for another thread; a leader that is held up tries again in the next round. A pin
// lasts until the slot's errand ends and the bytes are copied, and never while a caller's code
// runs. So every chain of waits ends at the drive, however few the slots.
#pragma once

#include "nvm/detail/replace.cuh"

namespace nvm {
namespace detail {

// A lane that sits out a round's transfers loses their time, so it first tries this often.
constexpr u32 kLooksARound = 4;

enum class Intent : u32 { kRead, kWrite, kOverwrite };

// Every member of `all` must make the same calls, even one that wants no line.
class Visit {
public:
    NVM_FN Visit(Cache cache, Group all, bool wanted, u64 line, Intent intent)
        : cache_(cache),
          all_(all),
          line_(line),
          peers_(match(all.lanes, wanted ? line : ~0ull)),
          intent_(intent),
          stage_(wanted ? kLooking : kDone) {}

    NVM_FN bool is_over() const { return !all_.where(stage_ != kDone); }
    NVM_FN u32 status() const { return status_; }
    NVM_FN u32 slot() const { return slot_; }

    // Steps 1 and 2. Returns whether this lane may now use slot(). leave() must follow.
    NVM_FN bool enter() {
        Errand errand;
        NVM_NO_UNROLL
        for (u32 looks = 0; looks < kLooksARound; ++looks) {
            if (!all_.where(leads() && stage_ == kLooking && !errand.kind && look(errand))) break;
        }
        if (leads() && stage_ == kPinned) poll(errand);
        note(errand, errand.run(cache_, all_));

        const u32 leader = lowest_one(peers_);
        const u32 news = all_.from(leader, stage_ | status_ << kStageBits);
        slot_ = all_.from(leader, slot_);
        stage_ = static_cast<Stage>(news & ((1u << kStageBits) - 1));
        status_ = news >> kStageBits;
        backoff_.rest_unless(all_.where(errand.kind || is_ready()));
        // What a leader has acquired must hold for all who copy.
        all_.sync();
        return is_ready();
    }

    // The end of step 3.
    NVM_FN void leave() {
        // A leader's fences must cover every copy.
        all_.sync();
        if (!is_ready()) return;
        if (leads()) {
            if (stage_ == kBlank) Errand{Errand::kBlank, slot_}.end(cache_, NVM_OK);
            unpin();
        }
        stage_ = kDone;
    }

private:
    enum Stage : u32 { kDone, kLooking, kPinned, kReady, kBlank };
    static constexpr u32 kStageBits = 3;

    NVM_FN bool leads() const { return !(peers_ & lanes_below()); }
    NVM_FN bool is_ready() const { return stage_ >= kReady; }

    NVM_FN void unpin() const {
        // Releases what was written, and puts what was read before the slot's next errand.
        fence();
        fetch_add32(cache_.gate(slot_), ~0u);
    }

    NVM_FN void fail(u32 status) {
        status_ = status;
        stage_ = kDone;
    }

    // Returns whether to look again at once.
    NVM_FN bool look(Errand& errand) {
        const Look set(cache_, line_);
        if (!set.found) {
            const Errand::Kind kind =
                intent_ == Intent::kOverwrite ? Errand::kBlank : Errand::kFill;
            return set.make_room(cache_, line_, kind, errand);
        }
        slot_ = set.slot;
        version_ = version_of(set.found);
        stage_ = kPinned;
        fetch_add32(cache_.gate(slot_), 1);
        return false;
    }

    // A pin keeps the gate from closing again, so all who wait for a read get its result.
    NVM_FN void poll(Errand& errand) {
        // Acquires the tag, the data and the status of the slot's last errand.
        const u32 gate = acquire32(cache_.gate(slot_));
        if (gate & NVM_GATE_PARKED) errand.adopt(cache_, slot_, gate);
        if (gate & NVM_GATE_CLOSED) return;
        const u64 tag = load64(cache_.tag(here(slot_)));
        if (tag >> kLineShift != line_ || version_of(tag) != version_) {
            // The slot was taken between the look and the pin.
            unpin();
            stage_ = kLooking;
        } else if (!(tag & (kArriving | kValid))) {
            fail(load_word(NVM_AT(cache_.errand(slot_), nvm_array_errand, status)));
            unpin();
        } else {
            cache_.mark_used(slot_, tag);
            admit(kReady, gate, count_ones(peers_));
        }
    }

    NVM_FN void admit(Stage stage, u32 gate, u32 hits) {
        // Before the write, so that a flush by any of our lanes afterwards must see it.
        if (intent_ != Intent::kRead && !(gate & NVM_GATE_DIRTY)) {
            set_bits32(cache_.gate(slot_), NVM_GATE_DIRTY);
        }
        cache_.count_hits(hits);
        stage_ = stage;
    }

    NVM_FN void note(Errand errand, u32 status) {
        if (errand.kind == Errand::kFill || errand.kind == Errand::kBlank) {
            slot_ = errand.slot;
            const bool blank = errand.kind == Errand::kBlank;
            if (!status) {
                admit(blank ? kBlank : kReady, blank ? NVM_GATE_DIRTY : 0, count_ones(peers_) - 1);
                return;
            }
            fail(status);
            unpin();
        } else if (errand.writes() && status) {
            // Another slot may still be freed, unless all are stuck.
            if (errand.kind == Errand::kRetry || stops_drive(status)) fail(status);
        }
    }

    Cache cache_;
    Group all_;
    u64 line_;
    u32 peers_;
    Intent intent_;
    Stage stage_;
    u32 status_ = NVM_OK;
    u32 slot_ = 0;
    u32 version_ = 0;
    Backoff backoff_;
};

// Starts reading each member's lines from `line` to `end`, where there is room.
NVM_FN void prefetch_lines(Cache cache, Group all, u64 line, u64 end) {
    for (; all.where(line < end); ++line) {
        const u32 peers = match(all.lanes, line < end ? line : ~0ull);
        bool looks = line < end && !(peers & lanes_below());
        Errand errand;
        NVM_NO_UNROLL
        for (u32 i = 0; i < kLooksARound && all.where(looks); ++i) {
            if (!looks) continue;
            const Look set(cache, line);
            looks = !set.found && set.make_room(cache, line, Errand::kPark, errand);
        }
        // Only a drive that has stopped can fail it.
        if (errand.run(cache, all)) end = 0;
    }
}

}  // namespace detail
}  // namespace nvm
