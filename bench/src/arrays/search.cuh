// SPDX-License-Identifier: BSD-2-Clause
// The example's search, with the benchmark's parameters.
#pragma once

#include "../../../examples/bfs/search.cuh"
#include "params.h"

template <class Edges>
NVM_FN void step(const Edges& edges, const search_params& p) {
    const Search search = {reinterpret_cast<const nvm_u64*>(p.offsets),
                           reinterpret_cast<int*>(p.levels), reinterpret_cast<int*>(p.grew),
                           p.vertices, static_cast<int>(p.level)};
    expand(edges, search, p.first + nvm::detail::thread_index(), p.end);
}
