// SPDX-License-Identifier: BSD-2-Clause
// Where a stripe keeps its blocks, and which members a request waits for.
//
// A warp keeps to one row of queues, which has a queue for each member. Within a queue the protocol
// is that of one drive, and a group never has tickets on two queues at once.
#pragma once

#include "nvm/detail/queue.cuh"

namespace nvm {
namespace detail {

struct Location {
    u32 member;
    u64 lba;
};

// Unit u is unit u / members of member u % members. Stored data depends on this. The quotient is
// exact below 2^64 / members, and a drive has fewer than 2^55 blocks.
NVM_FN Location locate(DriveView drive, u64 lba) {
    const u64 unit = lba >> drive.unit_shift();
    const u64 row = multiply_high(unit, drive.reciprocal());
    return {static_cast<u32>(unit) - static_cast<u32>(row) * drive.members(),
            lba - ((unit - row) << drive.unit_shift())};
}

// The blocks from `lba` to the end of its unit.
NVM_FN u32 rest_of_unit(DriveView drive, u64 lba) {
    const u32 unit = 1u << drive.unit_shift();
    return unit - (static_cast<u32>(lba) & (unit - 1));
}

// The queues that have a request's commands, in one word. On one drive it is the queue's index.
struct MemberRange {
    u32 word;

    // `last` has the last command, and the `before` members that precede it have the others.
    static NVM_FN MemberRange of(u32 row, u32 last, u32 before) {
        return {row | last << 16 | before << 24};
    }

    // The index of the row's first queue.
    NVM_FN u32 row() const { return kCompiledOut ? word : word & 0xffff; }
    NVM_FN u32 last() const { return word >> 16 & 0xff; }

    NVM_FN bool includes(DriveView drive, u32 member) const {
        return last() - member + (member > last() ? drive.members() : 0) <= word >> 24;
    }
};

// The reach of `blocks` blocks from `lba`. With none it is a flush, which goes to every member.
NVM_FN MemberRange member_range_of(Queue row, u64 lba, u32 blocks) {
    const DriveView drive = row.drive;
    const u32 most = drive.members() - 1;
    if (!blocks) return MemberRange::of(row.index, most, most);
    const u64 last = lba + blocks - 1;
    const u32 crossings =
        static_cast<u32>((last >> drive.unit_shift()) - (lba >> drive.unit_shift()));
    return MemberRange::of(row.index, locate(drive, last).member,
                           crossings < most ? crossings : most);
}

}  // namespace detail
}  // namespace nvm
