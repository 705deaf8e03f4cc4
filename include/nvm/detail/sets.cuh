// SPDX-License-Identifier: BSD-2-Clause
// What the set-associative caches have in common: tags, and which set a line belongs to. In a
// table's cache, a line is one row.
#pragma once

#include "nvm/array_layout.h"
#include "nvm/detail/group.cuh"

namespace nvm {
namespace detail {

// A tag, from the top: the line, a version that is new for each insertion, and these. With neither
// of the first two the slot is empty.
constexpr u64 kArriving = 1;
constexpr u64 kValid = 2;
constexpr u64 kUsed = 4;  // since the clock's hand last passed
constexpr u32 kVersionShift = 3;
constexpr u32 kLineShift = 64 - NVM_ARRAY_LINE_BITS;
constexpr u32 kVersionMask = (1u << (kLineShift - kVersionShift)) - 1;

NVM_FN bool is_empty(u64 tag) { return !(tag & (kArriving | kValid)); }

// names(): the slot has the line, or is being filled with it. holds(): the data is there now.
NVM_FN bool names(u64 tag, u64 line) { return tag >> kLineShift == line && !is_empty(tag); }
NVM_FN bool holds(u64 tag, u64 line) {
    return (tag & (~0ull << kLineShift | kValid)) == (line << kLineShift | kValid);
}
NVM_FN u32 version_of(u64 tag) { return static_cast<u32>(tag) >> kVersionShift & kVersionMask; }

// The tag with which a line is inserted.
NVM_FN u64 arriving(u64 line, u32 version) {
    return line << kLineShift | (version & kVersionMask) << kVersionShift | kArriving;
}

// Where a line is cached. With no such place the tag is 0.
struct Lookup {
    u32 slot;
    u64 tag;
};

// Scans a set's tags, which start at address `tags`, for one that `matches` the line. `first` is
// the set's first slot.
template <bool (&matches)(u64 tag, u64 line)>
NVM_FN Lookup scan_tags(u64 tags, u32 first, u64 line) {
    Lookup found = {first, 0};
    NVM_UNROLL
    for (u32 way = 0; way < NVM_ARRAY_WAYS; way += 2) {
        const Chunk pair = load_pair(tags + way * sizeof(u64));
        if (matches(pair.low, line)) found = {first + way, pair.low};
        if (matches(pair.high, line)) found = {first + way + 1, pair.high};
    }
    return found;
}

// A line's home is a slot in its set. The lines are cut into laps, of as many as the cache has
// slots, and those of one lap all have different homes.
//
// Here the line's place in its lap is 8 * `column` + `way`. Each way starts an eighth further round
// the sets, so that neighbouring lines do not contend for a set lock.
NVM_FN u32 home_in_lap(u32 column, u32 way, u32 sets) {
    const u32 set = column + way * sets / NVM_ARRAY_WAYS;
    return min(set, set - sets) * NVM_ARRAY_WAYS + way;
}

// The home of any line. Each lap but the first starts somewhere else, so that strides do not
// collide. `reciprocal` is (2^64 - 1) / sets.
NVM_FN u32 home_slot(u64 line, u32 sets, u64 reciprocal) {
    const u64 columns = line / NVM_ARRAY_WAYS;
    u32 lap = static_cast<u32>(multiply_high(columns, reciprocal));
    u32 column = static_cast<u32>(columns) - lap * sets;
    // The quotient may be one short.
    if (column >= sets) column -= sets, ++lap;
    column += static_cast<u32>(u64{lap * 0x9e3779b9u} * sets >> 32);
    return home_in_lap(min(column, column - sets), line % NVM_ARRAY_WAYS, sets);
}

}  // namespace detail
}  // namespace nvm
