// SPDX-License-Identifier: BSD-2-Clause
// Shares a batch's pieces among the warps that move them by command, each piece with a slot.
#pragma once

#include "pieces.cuh"

namespace nvm {
namespace detail {

// Has the warp call `move(slot, piece)`, each lane with a piece or an empty one, until there are
// none left or it returns false. It takes all of a batch, or after a sort its second part.
template <class Move>
NVM_FN void for_each_piece(const nvm_gather_params& params, Move move) {
    const nvm_gather_batch& batch = params.batch;
    const Group warp = {~0u};
    const u64 first_slot = thread_index() / 32 * params.warp_pieces;
    const PieceNumbers numbers = piece_numbers(batch, params.pieces);
    const u64 end_piece = min(params.end_piece, numbers.count);
    const u64 taken = NVM_AT(params.progress, nvm_gather_progress, pieces);
    // Warps take pieces as they get free, so a slow queue gets fewer.
    for (bool goes_on = true; goes_on;) {
        u64 first = first_slot;
        if (params.progress && warp.is_leader()) first = fetch_add64(taken, params.warp_pieces);
        first = params.first_piece + warp.shfl_leader(first);
        if (first >= end_piece) break;
        Piece piece;
        if (lane() < params.warp_pieces && first + lane() < end_piece) {
            piece = piece_at(batch, params.pieces, numbers.first + first + lane());
        }
        goes_on = move(first_slot + lane(), piece) && params.progress;
    }
    if (!params.progress || !warp.is_leader()) return;
    const u64 ended = NVM_AT(params.progress, nvm_gather_progress, warps);
    // Every warp's last take must come before its count,
    fence();
    if (fetch_add64(ended, 1) + 1 < params.warps) return;
    // and every count before the reset.
    fence();
    store64(taken, 0);
    store64(ended, 0);
}

}  // namespace detail
}  // namespace nvm
