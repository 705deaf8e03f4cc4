// SPDX-License-Identifier: BSD-2-Clause
// The primitives of cuda.cuh in plain C++, so that a host compiler accepts the device headers. To
// run them takes the CPU simulator, which provides the nvm_sim_ calls and makes each lane a
// coroutine.
#pragma once

#include "nvm/detail/access.h"

#define NVM_FN inline
#define NVM_CALLED
#define NVM_ANYWHERE
#define NVM_UNROLL
#define NVM_NO_UNROLL

// Registers the kernel with the simulator, by name, as the program starts.
#define NVM_KERNEL(name, Params, params)                         \
    static void name##_body(const Params& params);               \
    __attribute__((constructor)) static void name##_register() { \
        nvm_sim_register(#name, [](const void* argument) {       \
            name##_body(*static_cast<const Params*>(argument));  \
        });                                                      \
    }                                                            \
    static void name##_body(const Params& params)

// A kernel has one such variable at most.
#define NVM_SHARED(Type, name) Type& name = *static_cast<Type*>(nvm_sim_shared(sizeof(Type)))

extern "C" {
void nvm_sim_register(const char* name, void (*kernel)(const void*));
nvm_u32 nvm_sim_thread(void);
nvm_u32 nvm_sim_block_threads(void);
// The block's shared memory, with any contents.
void* nvm_sim_shared(nvm_u32 bytes);
// The address of the block's count of arrivals at barriers.
nvm_u64 nvm_sim_arrivals(void);
nvm_u64 nvm_sim_now(void);
void nvm_sim_sleep(nvm_u32 ns);
// A point where a seeded run may switch to another lane.
void nvm_sim_step(void);
void nvm_sim_note(nvm_access kind, nvm_u64 address, nvm_u32 bytes);
void nvm_sim_trap(void);
void nvm_sim_syncwarp(nvm_u32 lanes);
nvm_u32 nvm_sim_activemask(nvm_u32 site);
nvm_u32 nvm_sim_ballot(nvm_u32 lanes, bool vote);
nvm_u32 nvm_sim_match(nvm_u32 lanes, nvm_u64 key);
nvm_u64 nvm_sim_shuffle(nvm_u32 lanes, nvm_u64 value, nvm_u32 from);
}

namespace nvm {
namespace detail {

constexpr bool kIsSimulator = true;

NVM_FN u32 thread_index() { return nvm_sim_thread(); }
NVM_FN u32 lane() { return thread_index() % 32; }
NVM_FN u32 lanes_below() { return (1u << lane()) - 1; }
NVM_FN u32 block_threads() { return nvm_sim_block_threads(); }
NVM_FN u32 thread_in_block() { return thread_index() % block_threads(); }
NVM_FN u32 block_index() { return thread_index() / block_threads(); }
NVM_FN u32 warp_index() { return thread_index() / 32; }
NVM_FN u32 processor() { return warp_index(); }
NVM_FN u64 now_ns() { return nvm_sim_now(); }
NVM_FN void sleep_ns(u32 ns) { nvm_sim_sleep(ns); }
NVM_FN u32 no_hoist(u32 value) { return value; }
NVM_FN u64 no_hoist(u64 value) { return value; }
template <class T>
using LocalPointer = T*;
NVM_FN bool is_global(const void* pointer) { return pointer; }

NVM_FN u32 count_ones(u32 bits) { return __builtin_popcount(bits); }
NVM_FN u32 lowest_one(u32 bits) { return __builtin_ctz(bits); }
NVM_FN u32 highest_one(u64 bits) { return 63 - __builtin_clzll(bits); }
NVM_FN u64 multiply_high(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

NVM_FN u32 active_lanes(Site site) { return nvm_sim_activemask(static_cast<u32>(site)); }
NVM_FN u32 match_any_sync(u32 lanes, u64 key) { return nvm_sim_match(lanes, key); }
NVM_FN u32 ballot_sync(u32 lanes, bool vote) { return nvm_sim_ballot(lanes, vote); }
NVM_FN u32 shfl_sync(u32 lanes, u32 value, u32 from) { return nvm_sim_shuffle(lanes, value, from); }
NVM_FN u64 shfl_sync(u32 lanes, u64 value, u32 from) { return nvm_sim_shuffle(lanes, value, from); }
NVM_FN void syncwarp(u32 lanes) { nvm_sim_syncwarp(lanes); }
NVM_FN void trap() { nvm_sim_trap(); }

NVM_FN void fence_block() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    nvm_sim_note(NVM_ACCESS_BLOCK_FENCE, 0, 0);
}

NVM_FN void fence() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    nvm_sim_note(NVM_ACCESS_FENCE, 0, 0);
}

// Also orders memory against a drive's registers, which a C++ fence does not promise on Arm.
NVM_FN void fence_system() {
#if defined(__aarch64__)
    asm volatile("dmb osh" ::: "memory");
#else
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
#endif
    nvm_sim_note(NVM_ACCESS_SYSTEM_FENCE, 0, 0);
}

// The word at `address`, after a chance for another lane to get there first.
template <class T>
NVM_FN T* word(u64 address, nvm_access kind) {
    nvm_sim_step();
    nvm_sim_note(kind, address, sizeof(T));
    return reinterpret_cast<T*>(address);
}

template <class T>
NVM_FN T load(u64 at) {
    return __atomic_load_n(word<T>(at, NVM_ACCESS_LOAD), __ATOMIC_RELAXED);
}

template <class T>
NVM_FN T acquire(u64 at) {
    return __atomic_load_n(word<T>(at, NVM_ACCESS_ACQUIRE), __ATOMIC_ACQUIRE);
}

template <class T>
NVM_FN void store(u64 at, T value) {
    __atomic_store_n(word<volatile T>(at, NVM_ACCESS_STORE), value, __ATOMIC_RELAXED);
}

template <class T>
NVM_FN T compare_swap(u64 at, T expected, T value) {
    if (__atomic_compare_exchange_n(word<T>(at, NVM_ACCESS_LOAD), &expected, value, false,
                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
        nvm_sim_note(NVM_ACCESS_UPDATE, at, sizeof(T));
    }
    return expected;
}

NVM_FN u32 load32(u64 at) { return load<u32>(at); }
NVM_FN u64 load64(u64 at) { return load<u64>(at); }
NVM_FN u32 load32_system(u64 at) { return load<u32>(at); }
NVM_FN u32 acquire32(u64 at) { return acquire<u32>(at); }
NVM_FN u64 acquire64(u64 at) { return acquire<u64>(at); }
NVM_FN u32 acquire32_system(u64 at) { return acquire<u32>(at); }
NVM_FN void store32(u64 at, u32 v) { store(at, v); }
NVM_FN void store64(u64 at, u64 v) { store(at, v); }
NVM_FN void store32_system(u64 at, u32 v) { store(at, v); }
NVM_FN u32 compare_swap32(u64 at, u32 expected, u32 v) { return compare_swap(at, expected, v); }
NVM_FN u64 compare_swap64(u64 at, u64 expected, u64 v) { return compare_swap(at, expected, v); }

NVM_FN u32 fetch_add32(u64 at, u32 v) {
    return __atomic_fetch_add(word<u32>(at, NVM_ACCESS_UPDATE), v, __ATOMIC_RELAXED);
}

NVM_FN u64 fetch_add64(u64 at, u64 v) {
    return __atomic_fetch_add(word<u64>(at, NVM_ACCESS_UPDATE), v, __ATOMIC_RELAXED);
}

NVM_FN u64 fetch_or64(u64 at, u64 v) {
    return __atomic_fetch_or(word<u64>(at, NVM_ACCESS_UPDATE), v, __ATOMIC_RELAXED);
}

NVM_FN u64 exchange64(u64 at, u64 v) {
    return __atomic_exchange_n(word<u64>(at, NVM_ACCESS_UPDATE), v, __ATOMIC_RELAXED);
}

NVM_FN void add64(u64 at, u64 v) { fetch_add64(at, v); }

NVM_FN void flip32(u64 at, u32 v) {
    __atomic_fetch_xor(word<u32>(at, NVM_ACCESS_UPDATE), v, __ATOMIC_RELAXED);
}

using SharedWord = BlockWord;
NVM_FN SharedWord shared_word(const void* at) { return {reinterpret_cast<u64>(at)}; }

NVM_FN u32 load32(BlockWord at) { return load32(at.address); }
NVM_FN u64 load64(BlockWord at) { return load64(at.address); }
NVM_FN void store32(BlockWord at, u32 v) { store32(at.address, v); }
NVM_FN void store64(BlockWord at, u64 v) { store64(at.address, v); }
NVM_FN void add64(BlockWord at, u64 v) { add64(at.address, v); }
NVM_FN void flip32(BlockWord at, u32 v) { flip32(at.address, v); }
NVM_FN u32 fetch_add32(BlockWord at, u32 v) { return fetch_add32(at.address, v); }
NVM_FN u64 fetch_or64(BlockWord at, u64 v) { return fetch_or64(at.address, v); }
NVM_FN u64 exchange64(BlockWord at, u64 v) { return exchange64(at.address, v); }

NVM_FN u64 compare_swap64(BlockWord at, u64 expected, u64 v) {
    return compare_swap(at.address, expected, v);
}

NVM_FN u64 acquire64(BlockWord at) {
    return __atomic_load_n(word<u64>(at.address, NVM_ACCESS_BLOCK_ACQUIRE), __ATOMIC_ACQUIRE);
}

NVM_FN void sync_block() {
    // Releases what this thread did before the barrier.
    fence_block();
    const u32 barrier = fetch_add32(nvm_sim_arrivals(), 1) / block_threads();
    while (load32(nvm_sim_arrivals()) / block_threads() == barrier) sleep_ns(0);
    // Acquires what the other threads did.
    fence_block();
}

NVM_FN void raise64(u64 at, u64 v) {
    for (u64 old = load64(at); old < v;) {
        const u64 found = compare_swap64(at, old, v);
        old = found == old ? v : found;
    }
}

template <class T>
NVM_FN T read_plainly(u64 at) {
    T data;
    __builtin_memcpy(&data, reinterpret_cast<const void*>(at), sizeof data);
    nvm_sim_note(NVM_ACCESS_READ, at, sizeof data);
    return data;
}

template <class T>
NVM_FN void write_plainly(u64 at, T data) {
    __builtin_memcpy(reinterpret_cast<void*>(at), &data, sizeof data);
    nvm_sim_note(NVM_ACCESS_WRITE, at, sizeof data);
}

NVM_FN Chunk load_chunk(u64 at) { return read_plainly<Chunk>(at); }
NVM_FN u32 load_dword(u64 at) { return read_plainly<u32>(at); }
NVM_FN u64 load_word(u64 at) { return read_plainly<u64>(at); }
NVM_FN void store_chunk(u64 at, Chunk chunk) { write_plainly(at, chunk); }
NVM_FN void store_word(u64 at, u64 v) { write_plainly(at, v); }

NVM_FN void prefetch_l2(u64) {}
NVM_FN void fence_acquire() { fence(); }

NVM_FN void set_bits32(u64 at, u32 bits) {
    __atomic_fetch_or(word<u32>(at, NVM_ACCESS_UPDATE), bits, __ATOMIC_RELAXED);
}

NVM_FN void clear_bits64(u64 at, u64 bits) {
    __atomic_fetch_and(word<u64>(at, NVM_ACCESS_UPDATE), ~bits, __ATOMIC_RELAXED);
}

NVM_FN Chunk load_pair(u64 at) { return {load64(at), load64(at + sizeof(u64))}; }

template <class Word>
NVM_FN void load_data(u64 at, Word& data) {
    nvm_sim_step();
    data = read_plainly<Word>(at);
}

template <class Word>
NVM_FN void store_data(u64 at, Word data) {
    nvm_sim_step();
    write_plainly(at, data);
}

template <class T>
NVM_FN T fetch_add_data(u64 at, T value) {
    T *item = word<T>(at, NVM_ACCESS_UPDATE), old = {}, sum;
    do {
        sum = old + value;
    } while (
        !__atomic_compare_exchange(item, &old, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

// It races by design, so the race detector is not told of it.
template <class Word>
NVM_FN void load_data_racy(u64 at, Word& data) {
    nvm_sim_step();
    __builtin_memcpy(&data, reinterpret_cast<const void*>(at), sizeof data);
}

NVM_FN void store_byte_racy(u64 at, unsigned char value) {
    nvm_sim_step();
    __atomic_store_n(reinterpret_cast<unsigned char*>(at), value, __ATOMIC_RELAXED);
}

// A doorbell cannot be read back, so `last_value` mirrors it: no lane runs between the two stores.
NVM_FN bool ring(u64 doorbell, u32 value, u64 last_value, u32 previous) {
    store(doorbell, value);
    return __atomic_exchange_n(reinterpret_cast<u32*>(last_value), value, __ATOMIC_RELAXED) ==
           previous;
}

}  // namespace detail
}  // namespace nvm
