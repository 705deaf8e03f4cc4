// SPDX-License-Identifier: BSD-2-Clause
// The test pattern, and the hash behind seeded choices.
#pragma once

#include "nvm/detail/platform.cuh"

namespace nvm {
namespace detail {

// The word at byte `offset` of a drive: that offset plus one, under a 16-bit generation.
NVM_FN u64 pattern_word(u64 offset, u64 generation) {
    return ((offset + 1) & ((1ull << 48) - 1)) | generation << 48;
}

NVM_FN Chunk pattern_chunk(u64 offset, u64 generation) {
    return {pattern_word(offset, generation), pattern_word(offset + 8, generation)};
}

// The SplitMix64 finaliser.
NVM_FN u64 mix(u64 value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ull;
    value = (value ^ value >> 27) * 0x94d049bb133111ebull;
    return value ^ value >> 31;
}

// The `index`-th number of the sequence that `seed` names.
NVM_FN u64 seeded(u64 seed, u64 index) { return mix(seed + (index + 1) * 0x9e3779b97f4a7c15ull); }

}  // namespace detail
}  // namespace nvm
