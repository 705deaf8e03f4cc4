// SPDX-License-Identifier: BSD-2-Clause
// An array on a drive, which a kernel indexes through a cache in GPU memory.
//
//     __global__ void scale(nvm::Array<float> values, float factor) {
//         const nvm_u64 i = blockIdx.x * nvm_u64{blockDim.x} + threadIdx.x;
//         if (i < values.size()) values.set(i, values[i] * factor);
//     }
//
// Any thread may make any call but for_each(). None leaves a line held, so no pattern of calls can
// deadlock. The first failure reaches the host even if the kernel ignores it.
#pragma once

#include "nvm/detail/span.cuh"

namespace nvm {

// Items of any type that can be copied as bytes. Threads see each other's writes as they would in
// global memory: after a barrier, or in a later kernel.
template <class T>
class Array {
public:
    // The host makes an nvm_array, which converts to an Array of any type.
    NVM_ANYWHERE Array(const nvm_array& array) : array_(array) {}

    NVM_FN nvm_u64 size() const { return cache().array.bytes() / sizeof(T); }

    // An item, or zero bytes if it cannot be read.
    NVM_FN T operator[](nvm_u64 index) const {
        T item = detail::recast<T>(Zeros{});
        get(index, item);
        return item;
    }

    // The same with a status. After a failure `item` is as it was.
    NVM_FN Status get(nvm_u64 index, T& item) const {
        if constexpr (kIsWord) {
            const auto found = fetch<typename detail::Unit<sizeof(T)>::Word>(index);
            if (!found.status) item = detail::recast<T>(found.word);
            return Status(found.status);
        } else {
            T whole = item;
            const Status status = read(index, 1, &whole);
            if (status.ok()) item = whole;
            return status;
        }
    }

    NVM_FN Status set(nvm_u64 index, const T& item) const {
        if constexpr (kIsWord) {
            const auto word = detail::recast<typename detail::Unit<sizeof(T)>::Word>(item);
            const detail::Group all = cache().partition(detail::Call::kSet, sizeof(T));
            return Status(
                access<true>(all, true, index, [&](nvm_u64 at) { detail::store_data(at, word); }));
        } else {
            return write(index, 1, &item);
        }
    }

    // As CUDA's atomicAdd, for its types. Returns the old item, or zero bytes if it cannot be read.
    NVM_FN T atomic_add(nvm_u64 index, T value) const {
        T old = detail::recast<T>(Zeros{});
        atomic_add(index, value, old);
        return old;
    }

    // The same with a status. After a failure nothing was added, and `old` is as it was.
    NVM_FN Status atomic_add(nvm_u64 index, T value, T& old) const {
        static_assert(kIsWord, "atomic_add needs a type that atomicAdd takes");
        const detail::Group all = cache().partition(detail::Call::kAdd, sizeof(T));
        const auto add = [&](nvm_u64 at) { old = detail::fetch_add_data(at, value); };
        return Status(access<true>(all, true, index, add));
    }

    // These copy `count` items from index `first`, to or from any memory of this thread's. Lanes
    // that call together help each other. A failure ends the copy at the line that it is in.
    NVM_FN Status read(nvm_u64 first, nvm_u64 count, T* items) const {
        return copy<false>(first, count, items);
    }

    NVM_FN Status write(nvm_u64 first, nvm_u64 count, const T* items) const {
        return copy<true>(first, count, items);
    }

    // The fastest way to read. All 32 lanes of a warp must call it with one range, and between them
    // they call `use(index, item)` once for each item, in no order, up to the first failure.
    template <class Use>
    NVM_FN Status for_each(nvm_u64 first, nvm_u64 count, Use use) const {
        static_assert(kIsWord, "for_each needs items of 1, 2, 4, 8 or 16 bytes, aligned to that");
        if (const nvm_u32 refusal = check(first, count, false)) return Status(refusal);
        return Status(detail::for_each_item<T>(cache(), position(first), position(first + count),
                                               first, use));
    }

    // Starts reading the lines of these items, and does not wait. It is a hint: it passes over what
    // is beyond the end, and lines that have no free or clean slot.
    NVM_FN void prefetch(nvm_u64 first, nvm_u64 count = 1) const {
        const detail::Group all = cache().partition(detail::Call::kPrefetch, 0);
        count = first < size() ? detail::min(count, size() - first) : 0;
        const nvm_u64 end = count ? cache().line_of(position(first + count) - 1) + 1 : 0;
        detail::prefetch_lines(cache(), all, cache().line_of(position(first)), end);
    }

    // Moves every write that this thread can see to stable storage. It goes through the whole
    // cache, so it is for one warp to call, not for all. Fails if any write-back failed since
    // the last flush, even when this flush then succeeds in writing that line.
    NVM_FN Status flush() const {
        if (!array_.writable) return Status(NVM_OK);
        const detail::Group all = cache().partition(detail::Call::kFlush, 0);
        // Each lane writes back lines for the whole group, so it must see every lane's stores.
        all.sync();
        nvm_u32 status = detail::sweep(cache(), all, all.rank(), cache().slots(), all.size(), true);
        // The drive's flush must follow every lane's write-backs.
        all.sync();
        if (all.is_leader()) {
            const nvm_u32 flushed = detail::status_word(nvm::flush(array_.drive));
            const nvm_u32 earlier = cache().take_failed_write();
            if (!status) status = flushed ? flushed : earlier;
        }
        const nvm_u32 failed = all.ballot(status);
        return Status(all.shfl(detail::lowest_one(failed ? failed : all.lanes), status));
    }

private:
    // Whether one access moves an item, which then never straddles two lines.
    static constexpr bool kIsWord = sizeof(T) == alignof(T) && sizeof(T) <= 16;
    static constexpr nvm_u32 kAlignment = alignof(T) < 16 ? alignof(T) : 16;

    struct Zeros {
        unsigned char bytes[sizeof(T)];
    };

    NVM_FN detail::Cache cache() const { return {array_}; }
    NVM_FN nvm_u64 position(nvm_u64 index) const {
        return cache().array.start() + index * sizeof(T);
    }

    NVM_FN nvm_u32 check(nvm_u64 first, nvm_u64 count, bool writes) const {
        const bool has_layout = detail::owns(array_.drive.owner, array_.slots.owner);
        const nvm_u32 code = !has_layout                                ? NVM_BAD_BUFFER
                             : array_.start % kAlignment                ? NVM_BAD_ALIGNMENT
                             : writes && !array_.writable               ? NVM_READ_ONLY
                             : first > size() || count > size() - first ? NVM_BAD_RANGE
                                                                        : NVM_OK;
        return code ? cache().refuse(code, first, count, sizeof(T)) : code;
    }

    template <class Word>
    struct Fetched {
        Word word;
        nvm_u32 status;
    };

    template <class Word>
    struct Fetch {
        Word word;
        nvm_u64 index;
        bool wanted;
        nvm_u32 status;
    };

    template <class Word>
    NVM_FN Fetched<Word> fetch(nvm_u64 index) const {
        using namespace detail;
        const bool allowed = index < size() && array_.start % kAlignment == 0;
        Word word = {};
        const bool fits = cache().has_room_for_all();
        // This needs no group, so its loads start first.
        bool was_read =
            fits && allowed && cache().read_at_home(position(index), index % 32 == lane(), word);
        const Group all = cache().partition(Call::kGet, sizeof(T));
        if (!fits) was_read = cache().read_cached(all, allowed, position(index), word);
        const u32 served = all.ballot(was_read);
        if (all.is_leader()) cache().count_hits(count_ones(served));
        if (served == all.lanes) return {word, NVM_OK};
        Fetch<Word> miss = {word, index, !was_read, NVM_OK};
        fetch_pinned<Word>(array_.copy, all.lanes, LocalPointer<Fetch<Word>>(&miss));
        return {miss.word, miss.status};
    }

    // Not inlined, and with its state in local memory, so that a miss adds few registers.
    template <class Word>
    static NVM_CALLED void fetch_pinned(nvm_u64 copy, nvm_u32 lanes,
                                        detail::LocalPointer<Fetch<Word>> fetch) {
        const auto load = [&](nvm_u64 at) { detail::load_data(at, fetch->word); };
        const Array& array = *reinterpret_cast<const Array*>(copy);
        fetch->status = array.template access<false>({lanes}, fetch->wanted, fetch->index, load);
    }

    // Calls `use` once with an item's address, in each lane that has `wanted` set. The item's line
    // is pinned meanwhile, so it is in one slot alone, and stays there.
    template <bool kWrites, class Use>
    NVM_FN nvm_u32 access(detail::Group all, bool wanted, const nvm_u64& index, Use use) const {
        using namespace detail;
        const u32 refusal = wanted ? check(index, 1, kWrites) : u32{NVM_OK};
        PinGuard guard(all, wanted && !refusal, cache().line_of(position(index)),
                       kWrites ? Intent::kWrite : Intent::kRead);
        while (!guard.is_over(all)) {
            if (guard.enter(cache(), all))
                use(cache().data(guard.slot()) + cache().within(position(index)));
            guard.leave(cache(), all);
        }
        return refusal ? refusal : guard.status();
    }

    template <bool kWrites>
    NVM_FN Status copy(nvm_u64 first, nvm_u64 count, const T* items) const {
        using namespace detail;
        const Group all = cache().partition(kWrites ? Call::kWrite : Call::kRead, kAlignment);
        const u32 refusal = check(first, count, kWrites);
        const u64 bytes = refusal ? 0 : count * sizeof(T);
        const u32 status = copy_span<kWrites, kAlignment>(cache(), all, position(first), bytes,
                                                          reinterpret_cast<u64>(items));
        return Status(refusal ? refusal : status);
    }

    nvm_array array_;
};

}  // namespace nvm
