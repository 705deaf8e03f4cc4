// SPDX-License-Identifier: BSD-2-Clause
// Moves rows or ranges of files by list. nvm/detail/list.h has the protocol with the CPU.
//
// A warp takes a share of the batch's pieces, lists them, and waits for the reply. It copies the
// list's data to the caller's memory after that, or for a write from there before.
//
// A warp whose list waits for the disk leaves the GPU, with its cursor saved. Once all have left,
// the stream waits for the disk in their place, and the next launch goes on from the cursors. The
// kernel has no deadline: the host replies to every list, if only that it has given up.
//
// Where a batch is divided, further warps read its pinned rows in place. The warps with lists take
// from those rows too, so each side gets as many as it can move.
#pragma once

#include "in_place.cuh"
#include "pieces.cuh"

namespace nvm {
namespace detail {

constexpr u32 kListStateMask = (1 << NVM_LIST_STATE_BITS) - 1;
// More than any batch has of anything, and so little that every failure of a batch can add it.
constexpr u64 kPastEnd = u64{1} << 44;

template <bool kWrites>
class ListWarp {
public:
    NVM_FN ListWarp(const nvm_lists_params& params, u32 number)
        : params_(params),
          number_(number),
          list_(params.ring + sizeof(nvm_list_ring) + u64{number} * sizeof(nvm_list)),
          own_(params.state + sizeof(nvm_ring_state) + u64{number} * sizeof(nvm_list_warp)),
          cursor_(item<nvm_list_cursor>(own_, 0)) {}

    // Moves pieces until there are none left, or it is time to leave the GPU.
    NVM_FN void run() {
        for (u32 posts = 0;;) {
            if (!cursor_.entries) {
                if (posts == params_.most_posts) break;
                if (cursor_.next_piece == cursor_.end_piece && !take_pieces()) break;
                if (cursor_.is_stuck && is_still_stuck()) break;
                fill();
                if (!cursor_.entries) continue;
                post();
                ++posts;
            }
            const u32 reply = await_reply();
            if ((reply & kListStateMask) == NVM_LIST_WAITING) break;
            accept(reply);
        }
        // Every lane must have loaded the cursor before it is replaced.
        warp().sync();
        if (!lane()) item<nvm_list_cursor>(own_, 0) = cursor_;
        if (kWrites || !params_.batch.counts) return;
        add_count(NVM_AT(params_.batch.counts, nvm_gather_counts, page_cache), cached_bytes_);
        add_count(NVM_AT(params_.batch.counts, nvm_gather_counts, drive), fetched_bytes_);
    }

    // Whether each warp of the batch had one share, chosen by its number. The ring's counters, each
    // use of which is a round trip to the L2 cache, are then untouched. All warps give one answer.
    NVM_FN bool has_fixed_share() const { return has_fixed_share_; }

private:
    static NVM_FN Group warp() { return {~0u}; }

    // How many of `count` pieces with `bytes` in all a warp takes at a time: no more than fit a
    // list, and so many that all warps get the same number of lists.
    NVM_FN u32 share_of(u64 count, u64 bytes) const {
        const u32 typical = min((bytes + count - 1) / count, params_.pieces.bytes);
        const u32 most = min<u32>(NVM_LIST_PAYLOAD / (typical ? typical : 1), NVM_LIST_ENTRIES);
        const u64 least = params_.least_bytes / (typical + NVM_LIST_ENTRY_COST) + 1;
        const u64 per_warp = (count + params_.list_warps - 1) / params_.list_warps;
        const u64 lists = (per_warp + most - 1) / most, even = (per_warp + lists - 1) / lists;
        return min<u64>(most, even < least ? least : even);
    }

    // Adds `amount` to `counter`, and returns what that had.
    NVM_FN u64 take(u64 counter, u64 amount) const {
        return warp().shfl(0, lane() ? 0 : fetch_add64(counter, amount));
    }

    // Takes a share of the pieces that are not pinned, and returns whether any were left.
    NVM_FN bool take_listed(PieceNumbers numbers, u64 bytes) {
        const u64 warps = params_.list_warps, share = share_of(numbers.count, bytes);
        const u64 rounds = (numbers.count + warps * share - 1) / (warps * share);
        has_fixed_share_ = rounds == 1 && params_.is_alone;
        const u64 turn =
            has_fixed_share_ ? number_ : take(NVM_AT(params_.state, nvm_ring_state, shares), 1);
        if (turn >= rounds * warps) return false;
        // A disk is fastest in order. Threads that serve neighbours at once would contend for one
        // folio, so cached shares that are taken together lie far apart.
        const u64 first =
            share * (params_.expects_disk ? turn : turn % warps * rounds + turn / warps);
        cursor_.next_piece = numbers.first + min(first, numbers.count);
        cursor_.end_piece = numbers.first + min(first + share, numbers.count);
        cursor_.lists_pinned = false;
        // Every warp takes at least once, so with one round no share is left for a second time.
        has_last_share_ = rounds == 1;
        return true;
    }

    // Takes a share of a divided batch's pinned `rows`, each of which is one piece.
    NVM_FN bool take_pinned(u64 rows) {
        // The first shares leave half to the other warps.
        const u64 half = (rows + 1) / 2, share = share_of(half, half * params_.batch.row_bytes);
        const u64 first = take(NVM_AT(params_.state, nvm_ring_state, pinned_rows), share);
        if (first >= rows) return false;
        cursor_.next_piece = first;
        cursor_.end_piece = min(first + share, rows);
        cursor_.lists_pinned = true;
        return true;
    }

    NVM_FN bool take_pieces() {
        if (has_last_share_ && !params_.pinned_warps) return false;
        const nvm_gather_batch& batch = params_.batch;
        const PieceNumbers numbers = piece_numbers(batch, params_.pieces);
        const u64 piece_bytes = min(batch.row_bytes, params_.pieces.bytes);
        const u64 rows = numbers.count + (batch.run_rows ? item(batch.run_rows, batch.count) : 0);
        const u64 bytes = batch.ranges ? range_totals(batch).bytes : rows * piece_bytes;
        if (numbers.count && take_listed(numbers, bytes)) return true;
        return params_.pinned_warps && numbers.first && take_pinned(numbers.first);
    }

    // Lists as many of the warp's pieces as fit. It copies those itself that need no CPU.
    NVM_FN void fill() {
        const nvm_gather_batch& batch = params_.batch;
        u32 own_bytes = 0;
        cursor_.used = 0;
        for (u32 fitting = 32; fitting == 32 && cursor_.next_piece < cursor_.end_piece;) {
            const u64 number = cursor_.next_piece + lane();
            const Piece piece =
                number < cursor_.end_piece ? piece_at(batch, params_.pieces, number) : Piece{};
            const bool has_data = piece.bytes && !piece.is_padding;
            const bool is_pinned = !kWrites && has_data && !cursor_.lists_pinned &&
                                   is_in_place(batch, piece.start, piece.start + piece.bytes);
            const bool is_listed = has_data && !is_pinned;
            // An entry starts a chunk of its own, and has the alignment of its place.
            const u32 skipped = piece.place % sizeof(Chunk);
            const u32 size = is_listed ? (skipped + piece.bytes + 15) & ~15u : 0;
            const u32 listed = warp().ballot(is_listed), entry = cursor_.entries + rank_in(listed);
            const u32 used = cursor_.used + (listed ? sum_up_to_lane(size) : 0);
            const bool fits = used <= NVM_LIST_BYTES && entry + is_listed <= NVM_LIST_ENTRIES;
            const u32 fitted = warp().ballot(fits);
            if (fits && is_listed) {
                const u32 begin = used - size + skipped;
                store_chunk(NVM_AT(list_, nvm_list, entries) + entry * sizeof(nvm_list_entry),
                            {piece.start, u64{piece.bytes} << 32 | begin});
                place(entry) = {piece.place - begin, begin, begin + piece.bytes};
                own_bytes += piece.bytes;
            }
            if (!kWrites) {
                if (fits && is_pinned) cached_bytes_ += piece.bytes;
                copy_exactly(warp(), piece.place, is_pinned ? batch.file + piece.start : 0,
                             fits && !is_listed ? piece.bytes : 0);
            }
            // The lanes that fit are the first ones, since both sums only grow.
            fitting = count_ones(fitted);
            if (fitting) cursor_.used = warp().shfl(fitting - 1, used);
            cursor_.entries += count_ones(listed & fitted);
            cursor_.next_piece = min(cursor_.next_piece + fitting, cursor_.end_piece);
        }
        if (!kWrites && cursor_.entries) cursor_.bytes = warp().shfl(31, sum_up_to_lane(own_bytes));
        // Each lane will read the places that others have stored.
        warp().sync();
    }

    NVM_FN nvm_list_place& place(u32 entry) const {
        return item<nvm_list_place>(NVM_AT(own_, nvm_list_warp, places), entry);
    }

    // The place of the entry that has the chunk at position `at`, given a `guess`.
    NVM_FN nvm_list_place correct(nvm_list_place guess, u32 at) const {
        if (guess.begin < at + sizeof(Chunk) && at < guess.end) return guess;
        u32 entry = 0;
        NVM_NO_UNROLL
        for (u32 step = NVM_LIST_ENTRIES / 2; step; step /= 2) {
            if (entry + step < cursor_.entries && place(entry + step).begin < at + sizeof(Chunk))
                entry += step;
        }
        return place(entry);
    }

    // Copies the list's data to the entries' places, or for a write from them. The warp goes
    // through the data in order, whatever the entries' sizes, so that it crosses PCIe in whole
    // lines.
    NVM_FN void copy_data() const {
        constexpr u32 kLoads = 8, kStep = 32 * sizeof(Chunk);
        const u64 data = NVM_AT(list_, nvm_list, data);
        NVM_NO_UNROLL
        for (u32 first = lane() * sizeof(Chunk); first < cursor_.used; first += kLoads * kStep) {
            Chunk chunks[kLoads] = {};
            nvm_list_place guesses[kLoads] = {};
            NVM_UNROLL
            for (u32 i = 0, at = first; i < kLoads; ++i, at += kStep) {
                if (at >= cursor_.used) continue;
                if (!kWrites) chunks[i] = load_chunk(data + at);
                // The guess is right where all entries have one size.
                guesses[i] = place(at * cursor_.entries / cursor_.used);
            }
            NVM_UNROLL
            for (u32 i = 0, at = first; i < kLoads; ++i, at += kStep) {
                if (at >= cursor_.used) continue;
                const nvm_list_place found = correct(guesses[i], at);
                if (kWrites) {
                    chunks[i] = load_chunk(found.base + at);
                } else {
                    store_part(found.base + at, chunks[i], found.begin > at ? found.begin - at : 0,
                               min<u32>(found.end - at, sizeof(Chunk)));
                }
            }
            NVM_UNROLL
            for (u32 i = 0, at = first; i < kLoads; ++i, at += kStep) {
                if (kWrites && at < cursor_.used) store_chunk(data + at, chunks[i]);
            }
        }
    }

    NVM_FN void post() const {
        if (kWrites) copy_data();
        // The leader's fence must cover all lanes' stores to the list.
        warp().sync();
        if (lane()) return;
        const u32 ticket = fetch_add32(NVM_AT(params_.state, nvm_ring_state, tickets), 1);
        store32_system(NVM_AT(list_, nvm_list, count), cursor_.entries);
        store32_system(NVM_AT(list_, nvm_list, expects_disk), params_.expects_disk);
        store_word(NVM_AT(list_, nvm_list, batch), params_.batch.fault);
        store32_system(NVM_AT(list_, nvm_list, reply), NVM_LIST_POSTED);
        // Releases the list to the CPU.
        fence_system();
        store32_system(NVM_AT(params_.ring, nvm_list_ring, posts) + ticket % NVM_RING_LISTS * 4,
                       (ticket + 1) << NVM_LIST_NUMBER_BITS | number_);
    }

    NVM_FN u32 load_reply() const {
        // Acquires the list from the CPU.
        return warp().shfl(0, lane() ? 0 : acquire32_system(NVM_AT(list_, nvm_list, reply)));
    }

    NVM_FN u32 await_reply() const {
        const u32 least = params_.is_last ? NVM_LIST_DONE : NVM_LIST_WAITING;
        for (u32 polls = 1;; ++polls) {
            const u32 reply = load_reply();
            if ((reply & kListStateMask) >= least) return reply;
            // Each poll takes the place of a read of data on the link.
            sleep_ns(min(polls, 128u) * 128);
        }
    }

    NVM_FN void accept(u32 reply) {
        // What the leader has acquired must be visible to all lanes,
        warp().sync();
        if ((reply & kListStateMask) != NVM_LIST_DONE) {
            cursor_.is_stuck = reply == NVM_LIST_STUCK;
            fail();
        } else if (!kWrites) {
            copy_data();
            const u32 fetched = reply >> NVM_LIST_STATE_BITS;
            if (!lane()) fetched_bytes_ += fetched, cached_bytes_ += cursor_.bytes - fetched;
        }
        // and they must be done with the places before the next list's are stored.
        warp().sync();
        cursor_.entries = 0;
    }

    // A thread may still be using a stuck list, which therefore fails the batch that needs it.
    NVM_FN bool is_still_stuck() {
        cursor_.is_stuck = load_reply() == NVM_LIST_STUCK;
        // What the leader has acquired must be visible to all lanes.
        warp().sync();
        if (cursor_.is_stuck) fail();
        return cursor_.is_stuck;
    }

    // No warp takes more pieces after this, since both counters are then past any batch's end.
    NVM_FN void fail() {
        cursor_.next_piece = cursor_.end_piece;
        if (lane()) return;
        if (!has_fixed_share_) {
            add64(NVM_AT(params_.state, nvm_ring_state, shares), kPastEnd);
            add64(NVM_AT(params_.state, nvm_ring_state, pinned_rows), kPastEnd);
        }
        if (params_.batch.failure_flag) store32(params_.batch.failure_flag, 1);
        store64(NVM_AT(params_.batch.fault, nvm_gather_fault, failed_lists), 1);
    }

    const nvm_lists_params& params_;
    const u32 number_;
    const u64 list_;  // the nvm_list
    const u64 own_;   // the nvm_list_warp
    nvm_list_cursor cursor_;
    bool has_last_share_ = false;
    bool has_fixed_share_ = false;
    u64 cached_bytes_ = 0;
    u64 fetched_bytes_ = 0;
};

// Reads the pinned rows of a divided batch, until the warps have taken them all.
NVM_FN void read_pinned_rows(const nvm_lists_params& params) {
    const nvm_gather_batch& batch = params.batch;
    const u64 rows = item(batch.split, 0), per_row = params.chunks.per_row;
    const u64 counter = NVM_AT(params.state, nvm_ring_state, pinned_rows);
    for (u64 copied = 0;;) {
        const u64 first = Group{~0u}.shfl(0, lane() ? 0 : fetch_add64(counter, params.pinned_rows));
        if (first >= rows) {
            if (!lane() && batch.counts && copied)
                add64(NVM_AT(batch.counts, nvm_gather_counts, page_cache),
                      copied * batch.row_bytes);
            return;
        }
        const u64 end = min(first + params.pinned_rows, rows);
        for (u64 at = first * per_row + lane(); at < end * per_row; at += 32)
            copy_pinned_chunk(batch, params.chunks, at);
        copied += end - first;
    }
}

// The last warp of a batch readies the ring for the next, and tells the host.
NVM_FN void end_batch(const nvm_lists_params& params) {
    const u64 state = params.state, ended = NVM_AT(state, nvm_ring_state, ended_warps);
    // Every warp's last take must come before its count,
    fence();
    if (fetch_add32(ended, 1) + 1 < params.list_warps + params.pinned_warps) return;
    // and every count before the reset.
    fence();
    store64(NVM_AT(state, nvm_ring_state, shares), 0);
    store64(NVM_AT(state, nvm_ring_state, pinned_rows), 0);
    store32(ended, 0);
    // A kernel that has stored to host memory takes longer to end.
    if (params.is_in_graph) return;
    const u32 batches = fetch_add32(NVM_AT(state, nvm_ring_state, batches), 1) + 1;
    store32_system(NVM_AT(params.ring, nvm_list_ring, ended_batches), batches);
}

template <bool kWrites>
NVM_FN void move_by_list(const nvm_lists_params& params) {
    const u32 number = thread_index() / 32;
    if (number >= params.list_warps + params.pinned_warps) return;
    if (number < params.list_warps) {
        ListWarp<kWrites> warp(params, number);
        warp.run();
        // Such a batch leaves no counter to reset, and the host need not learn of its end.
        if (warp.has_fixed_share() && params.is_in_graph) return;
    } else if (!kWrites) {
        read_pinned_rows(params);
    }
    if (params.is_last && !lane()) end_batch(params);
}

}  // namespace detail
}  // namespace nvm
