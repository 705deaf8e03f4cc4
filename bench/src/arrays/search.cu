// SPDX-License-Identifier: BSD-2-Clause
// The example's search, over an array.
#include "search.cuh"

NVM_KERNEL(nvm_search_array, search_params, p) { step(nvm::Array<unsigned>(p.edges), p); }
