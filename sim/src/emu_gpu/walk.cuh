// SPDX-License-Identifier: BSD-2-Clause
// emu-gpu's view of memory: bus addresses and PRPs, as strict as the software controller's.
#pragma once

#include "emu.h"
#include "nvm/detail/group.cuh"

namespace emu {

using namespace nvm::detail;

// NVMe status fields, with "do not retry" set.
constexpr u32 kInvalidOpcode = 0x4001;
constexpr u32 kInvalidField = 0x4002;
constexpr u32 kTransferError = 0x4004;
constexpr u32 kInvalidNamespace = 0x400b;
constexpr u32 kPrpOffsetInvalid = 0x4013;
constexpr u32 kWriteProtected = 0x4020;
constexpr u32 kOutOfRange = 0x4080;
constexpr u32 kCapacityExceeded = 0x4081;
constexpr u32 kWriteFault = 0x4280;
constexpr u32 kReadError = 0x4281;

// The address behind a bus address in `window`, or 0.
NVM_FN u64 translate(const nvm_emu_window& window, u64 bus) {
    u64 offset = bus & ((1ull << NVM_EMU_WINDOW_SHIFT) - 1);
    if (window.scattered) {
        const u64 page = offset >> window.page_shift;
        if (page % 2 == 0) return 0;
        // Past the window this wraps, and fails the comparison below.
        offset = window.bytes - ((page / 2 + 1) << window.page_shift) +
                 (offset & ((1u << window.page_shift) - 1));
    }
    return offset < window.bytes ? window.address + offset : 0;
}

// The window that a lane used last. None changes while the kernel runs.
struct LastWindow {
    u32 tag;  // the top of its bus addresses; 0, like an empty window, maps nothing
    nvm_emu_window window;

    NVM_FN u64 translate(const nvm_emu& emu, u64 bus) {
        if (bus >> NVM_EMU_WINDOW_SHIFT != tag) {
            tag = static_cast<u32>(bus >> NVM_EMU_WINDOW_SHIFT);
            window = tag - 1 < NVM_EMU_WINDOWS
                         ? reinterpret_cast<const nvm_emu_window*>(emu.windows)[tag - 1]
                         : nvm_emu_window{};
        }
        return emu::translate(window, bus);
    }
};

NVM_FN u64 translate(const nvm_emu& emu, u64 bus) { return LastWindow{}.translate(emu, bus); }

// Steps through the pages of one command.
struct Walk {
    u64 address = 0;  // the rest of the current page
    u32 bytes = 0;
    u32 left;  // beyond it
    u32 status = 0;

    NVM_FN Walk(const nvm_emu& emu, u64 prp1, u64 prp2, u32 total) : left(total), next_(prp2) {
        if (!total) return;
        enter(emu, prp1, 4);
        in_list_ = left > NVM_PAGE_BYTES;
    }

    // Moves to the next page. At the end, and after an error, `bytes` is 0.
    NVM_FN void advance(const nvm_emu& emu) {
        bytes = 0;
        if (!left) return;
        if (!in_list_) return enter(emu, next_, NVM_PAGE_BYTES);
        if ((next_ + 8) % NVM_PAGE_BYTES == 0 && left > NVM_PAGE_BYTES) {
            // The last slot of a page chains to another, which must start a page.
            next_ = list_entry(emu);
            if (!status && next_ % NVM_PAGE_BYTES) fail(kPrpOffsetInvalid);
        }
        const u64 page = status ? 0 : list_entry(emu);
        next_ += 8;
        if (!status) enter(emu, page, NVM_PAGE_BYTES);
    }

    // The address of the next `size` bytes, or 0. The first page must be aligned to them.
    NVM_FN u64 next(const nvm_emu& emu, u32 size) {
        if (!bytes) advance(emu);
        if (!bytes) return 0;
        bytes -= size;
        address += size;
        return address - size;
    }

    NVM_FN void fail(u32 why) {
        status = why;
        bytes = left = 0;
    }

private:
    NVM_FN void enter(const nvm_emu& emu, u64 bus, u32 alignment) {
        const u32 room = NVM_PAGE_BYTES - bus % NVM_PAGE_BYTES;
        bytes = left < room ? left : room;
        left -= bytes;
        address = translate(emu, bus);
        if (bus % alignment) return fail(kPrpOffsetInvalid);
        if (!address) fail(kTransferError);
    }

    NVM_FN u64 list_entry(const nvm_emu& emu) {
        const u64 entry = translate(emu, next_);
        if (next_ % 8 || !entry) {
            fail(next_ % 8 ? kPrpOffsetInvalid : kTransferError);
            return 0;
        }
        return load_word(entry);
    }

    u64 next_;
    bool in_list_ = false;
};

}  // namespace emu
