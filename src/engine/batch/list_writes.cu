// SPDX-License-Identifier: BSD-2-Clause
// Writes rows or ranges of files by list.
#include "lists.cuh"

NVM_KERNEL(nvm_scatter_lists, nvm_lists_params, params) { nvm::detail::move_by_list<true>(params); }
