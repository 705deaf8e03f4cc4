// SPDX-License-Identifier: BSD-2-Clause
// The example's search, over memory that the GPU can address.
#include "search.cuh"

namespace {

struct Pointer {
    const unsigned* items;

    NVM_FN void prefetch(nvm_u64, nvm_u64) const {}

    template <class Use>
    NVM_FN nvm::Status for_each(nvm_u64 first, nvm_u64 count, Use use) const {
        for (nvm_u64 i = first + nvm::detail::lane(); i < first + count; i += 32) use(i, items[i]);
        return nvm::Status(NVM_OK);
    }
};

}  // namespace

NVM_KERNEL(nvm_search_plain, search_params, p) {
    step(Pointer{reinterpret_cast<const unsigned*>(p.memory)}, p);
}
