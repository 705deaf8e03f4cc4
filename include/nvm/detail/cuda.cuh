// SPDX-License-Identifier: BSD-2-Clause
// The primitives in PTX. Needs no header, so NVRTC compiles it without a toolkit.
//
// A name without a scope is relaxed at GPU scope; "system" ones also cover the drive and the CPU.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "nvm-gpu needs sm_70 or later: its waits rely on independent thread scheduling"
#endif

#define NVM_FN __device__ __forceinline__
#define NVM_CALLED __device__ __noinline__
#define NVM_ANYWHERE __host__ __device__
#define NVM_UNROLL _Pragma("unroll")
#define NVM_NO_UNROLL _Pragma("unroll 1")

// Defines a kernel that runs on a GPU and in the CPU simulator. It takes one structure.
#define NVM_KERNEL(name, Params, params) extern "C" __global__ void name(const Params params)

// Declares a variable that a block's threads share, on a GPU and in the CPU simulator.
#define NVM_SHARED(Type, name) __shared__ Type name

namespace nvm {
namespace detail {

constexpr bool kIsSimulator = false;

NVM_FN u32 lane() {
    u32 value;
    asm("mov.u32 %0, %%laneid;" : "=r"(value));
    return value;
}

// It is volatile so that it is read at each use, and takes no register in between.
NVM_FN u32 lanes_below() {
    u32 value;
    asm volatile("mov.u32 %0, %%lanemask_lt;" : "=r"(value));
    return value;
}

NVM_FN u32 thread_in_block() {
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

NVM_FN u32 block_threads() { return blockDim.x * blockDim.y * blockDim.z; }

// The block's and the warp's numbers in the grid. They only spread load, so they may wrap.
NVM_FN u32 block_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }

NVM_FN u32 warp_index() {
    return block_index() * ((block_threads() + 31) / 32) + thread_in_block() / 32;
}

// The multiprocessor that runs this thread just now. It too only spreads load.
NVM_FN u32 processor() {
    u32 value;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(value));
    return value;
}

// The thread's number in a one-dimensional grid.
NVM_FN u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

NVM_FN u64 now_ns() {
    u64 value;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(value));
    return value;
}

NVM_FN void sleep_ns(u32 ns) { asm volatile("nanosleep.u32 %0;" ::"r"(ns)); }

// An optimiser barrier: nothing computed from `value` is hoisted above this point. Otherwise the
// compiler precomputes every address of a loop's rare branches, and holds each in two registers.
NVM_FN u32 no_hoist(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

NVM_FN u64 no_hoist(u64 value) {
    asm volatile("" : "+l"(value));
    return value;
}

// A pointer to one of this thread's variables, in one register and not two. It hides which variable
// that is. The compiler must then keep it in local memory, with whatever contains it, and load its
// fields again after each of the accesses below.
template <class T>
class LocalPointer {
public:
    NVM_FN explicit LocalPointer(T* object)
        : address_(no_hoist(static_cast<u32>(__cvta_generic_to_local(object)))) {}

    NVM_FN T* operator->() const { return static_cast<T*>(__cvta_local_to_generic(address_)); }

private:
    u32 address_;
};

NVM_FN bool is_global(const void* pointer) { return pointer && __isGlobal(pointer); }

NVM_FN u32 count_ones(u32 bits) { return __popc(bits); }
NVM_FN u32 lowest_one(u32 bits) { return __ffs(bits) - 1; }
NVM_FN u32 highest_one(u64 bits) { return 63 - __clzll(bits); }
NVM_FN u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

NVM_FN u32 active_lanes(Site) { return __activemask(); }

// A lane always matches itself, so adding its bit changes nothing but what the assembler may
// assume. Where all lanes have one key, ptxas 12.9 to 13.3 take the result to be the same in the
// whole warp, even in divergent code, and use one lane's copy as the mask of later collectives.
// Groups that have reconverged meanwhile then run those as one. tests/src/compilers/masks.cu is the
// smallest case.
NVM_FN u32 match_any_sync(u32 lanes, u64 key) {
    return __match_any_sync(lanes, key) | (lanes_below() + 1);
}

NVM_FN u32 ballot_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote); }
NVM_FN u32 shfl_sync(u32 lanes, u32 value, u32 from) { return __shfl_sync(lanes, value, from); }
NVM_FN u64 shfl_sync(u32 lanes, u64 value, u32 from) { return __shfl_sync(lanes, value, from); }
NVM_FN void syncwarp(u32 lanes) { __syncwarp(lanes); }

// A barrier for the block. Unlike __syncthreads(), it lets a warp's lanes arrive separately.
NVM_FN void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

NVM_FN void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
NVM_FN void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
NVM_FN void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// A BlockWord that is known to be in shared memory.
struct SharedWord {
    u32 address;
};

NVM_FN SharedWord shared_word(const void* word) {
    return {static_cast<u32>(__cvta_generic_to_shared(word))};
}

// Each of the following takes a u64 for an address in global memory, a BlockWord or a SharedWord.
NVM_FN u64 address_of(u64 address) { return address; }
NVM_FN u64 address_of(BlockWord word) { return word.address; }
NVM_FN u64 address_of(SharedWord word) { return word.address; }

#define NVM_LOAD(name, Word, type, instruction, operand) \
    NVM_FN type name(Word word) {                        \
        type value;                                      \
        asm volatile(instruction " %0, [%1];"            \
                     : operand(value)                    \
                     : "l"(address_of(word))             \
                     : "memory");                        \
        return value;                                    \
    }
NVM_LOAD(load32, u64, u32, "ld.relaxed.gpu.global.u32", "=r")
NVM_LOAD(load32, SharedWord, u32, "ld.relaxed.cta.shared.u32", "=r")
NVM_LOAD(load64, u64, u64, "ld.relaxed.gpu.global.u64", "=l")
NVM_LOAD(load64, BlockWord, u64, "ld.relaxed.cta.u64", "=l")
NVM_LOAD(load64, SharedWord, u64, "ld.relaxed.cta.shared.u64", "=l")
NVM_LOAD(load32_system, u64, u32, "ld.relaxed.sys.global.u32", "=r")
NVM_LOAD(acquire32, u64, u32, "ld.acquire.gpu.global.u32", "=r")
NVM_LOAD(acquire64, u64, u64, "ld.acquire.gpu.global.u64", "=l")
NVM_LOAD(acquire64, BlockWord, u64, "ld.acquire.cta.u64", "=l")
NVM_LOAD(acquire64, SharedWord, u64, "ld.acquire.cta.shared.u64", "=l")
NVM_LOAD(acquire32_system, u64, u32, "ld.acquire.sys.global.u32", "=r")
#undef NVM_LOAD

#define NVM_STORE(name, Word, type, instruction, operand)                                          \
    NVM_FN void name(Word word, type value) {                                                      \
        asm volatile(instruction " [%0], %1;" ::"l"(address_of(word)), operand(value) : "memory"); \
    }
NVM_STORE(store32, u64, u32, "st.relaxed.gpu.global.u32", "r")
NVM_STORE(store32, SharedWord, u32, "st.relaxed.cta.shared.u32", "r")
NVM_STORE(store64, u64, u64, "st.relaxed.gpu.global.u64", "l")
NVM_STORE(store64, BlockWord, u64, "st.relaxed.cta.u64", "l")
NVM_STORE(store64, SharedWord, u64, "st.relaxed.cta.shared.u64", "l")
NVM_STORE(store32_system, u64, u32, "st.relaxed.sys.global.u32", "r")
NVM_STORE(add64, u64, u64, "red.relaxed.gpu.global.add.u64", "l")
NVM_STORE(add64, BlockWord, u64, "red.relaxed.cta.add.u64", "l")
NVM_STORE(add64, SharedWord, u64, "red.relaxed.cta.shared.add.u64", "l")
NVM_STORE(flip32, u64, u32, "red.relaxed.gpu.global.xor.b32", "r")
NVM_STORE(flip32, SharedWord, u32, "red.relaxed.cta.shared.xor.b32", "r")
NVM_STORE(raise64, u64, u64, "red.relaxed.gpu.global.max.u64", "l")
// The mmio qualifier came with CUDA 12.2. Before it, volatile is the store that is never merged.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
NVM_STORE(store_mmio, u64, u32, "st.mmio.relaxed.sys.global.u32", "r")
#else
NVM_STORE(store_mmio, u64, u32, "st.volatile.global.u32", "r")
#endif
#undef NVM_STORE

#define NVM_ATOMIC(name, Word, type, instruction, result, operand) \
    NVM_FN type name(Word word, type value) {                      \
        type old;                                                  \
        asm volatile(instruction " %0, [%1], %2;"                  \
                     : result(old)                                 \
                     : "l"(address_of(word)), operand(value)       \
                     : "memory");                                  \
        return old;                                                \
    }
NVM_ATOMIC(fetch_add32, u64, u32, "atom.relaxed.gpu.global.add.u32", "=r", "r")
NVM_ATOMIC(fetch_add32, SharedWord, u32, "atom.relaxed.cta.shared.add.u32", "=r", "r")
NVM_ATOMIC(fetch_add64, u64, u64, "atom.relaxed.gpu.global.add.u64", "=l", "l")
NVM_ATOMIC(fetch_or64, u64, u64, "atom.relaxed.gpu.global.or.b64", "=l", "l")
NVM_ATOMIC(fetch_or64, SharedWord, u64, "atom.relaxed.cta.shared.or.b64", "=l", "l")
NVM_ATOMIC(exchange64, u64, u64, "atom.relaxed.gpu.global.exch.b64", "=l", "l")
NVM_ATOMIC(exchange64, SharedWord, u64, "atom.relaxed.cta.shared.exch.b64", "=l", "l")
#undef NVM_ATOMIC

#define NVM_COMPARE_SWAP(name, Word, type, instruction, result, operand)        \
    NVM_FN type name(Word word, type expected, type value) {                    \
        type old;                                                               \
        asm volatile(instruction " %0, [%1], %2, %3;"                           \
                     : result(old)                                              \
                     : "l"(address_of(word)), operand(expected), operand(value) \
                     : "memory");                                               \
        return old;                                                             \
    }
NVM_COMPARE_SWAP(compare_swap32, u64, u32, "atom.relaxed.gpu.global.cas.b32", "=r", "r")
NVM_COMPARE_SWAP(compare_swap64, u64, u64, "atom.relaxed.gpu.global.cas.b64", "=l", "l")
NVM_COMPARE_SWAP(compare_swap64, BlockWord, u64, "atom.relaxed.cta.cas.b64", "=l", "l")
#undef NVM_COMPARE_SWAP

// Bulk data, ordered by the acquire or fence next to it. Written out so that the compiler cannot
// choose the non-coherent cache, which never sees a drive's writes.
NVM_FN Chunk load_chunk(u64 address) {
    Chunk chunk;
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(chunk.low), "=l"(chunk.high)
                 : "l"(address)
                 : "memory");
    return chunk;
}

NVM_FN void store_chunk(u64 address, Chunk chunk) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(chunk.low), "l"(chunk.high)
                 : "memory");
}

NVM_FN u32 load_dword(u64 address) {
    u32 dword;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(dword) : "l"(address) : "memory");
    return dword;
}

NVM_FN u64 load_word(u64 address) {
    u64 word;
    asm volatile("ld.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
    return word;
}

NVM_FN void store_word(u64 address, u64 word) {
    asm volatile("st.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

// A hint that `address` will be loaded. All of a GPU's accesses meet in L2, so it makes none stale.
NVM_FN void prefetch_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#if __CUDA_ARCH__ >= 800
// Starts to load 512 bytes into L1, with no register to wait for them. It copies a dword of each
// 32-byte sector asynchronously, into 64 bytes of shared memory that nothing reads.
NVM_FN void start_loading_l1(u64 address) {
    __shared__ u32 sink[16];
    NVM_UNROLL
    for (u32 i = 0; i < 16; ++i) {
        const u32 to = static_cast<u32>(__cvta_generic_to_shared(sink + i));
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(address + 32 * i)
                     : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
}

NVM_FN void finish_loading_l1() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// Orders earlier loads before all that follows. Where it exists, it is cheaper than fence().
NVM_FN void fence_acquire() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.gpu;" ::: "memory");
#else
    fence();
#endif
}

NVM_FN void set_bits32(u64 address, u32 bits) {
    asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(address), "r"(bits) : "memory");
}

NVM_FN void clear_bits64(u64 address, u64 bits) {
    asm volatile("red.relaxed.gpu.global.and.b64 [%0], %1;" ::"l"(address), "l"(~bits) : "memory");
}

// Two words, each of them untorn.
NVM_FN Chunk load_pair(u64 address) {
    Chunk pair;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(address)
                 : "memory");
    return pair;
}

// An array's cached data, in words of each size. A lock orders these accesses.
#define NVM_DATA(type, suffix, held, constraint)                                  \
    NVM_FN void load_data(u64 address, type& word) {                              \
        held value;                                                               \
        asm volatile("ld.relaxed.gpu.global." suffix " %0, [%1];"                 \
                     : "=" constraint(value)                                      \
                     : "l"(address)                                               \
                     : "memory");                                                 \
        word = static_cast<type>(value);                                          \
    }                                                                             \
    NVM_FN void store_data(u64 address, type word) {                              \
        const held value = word;                                                  \
        asm volatile("st.relaxed.gpu.global." suffix " [%0], %1;" ::"l"(address), \
                     constraint(value)                                            \
                     : "memory");                                                 \
    }
NVM_DATA(unsigned char, "u8", u32, "r")
NVM_DATA(unsigned short, "u16", u32, "r")
NVM_DATA(u32, "u32", u32, "r")
NVM_DATA(u64, "u64", u64, "l")
#undef NVM_DATA
NVM_FN void load_data(u64 address, Chunk& word) { word = load_pair(address); }
NVM_FN void store_data(u64 address, Chunk word) { store_chunk(address, word); }

// Relaxed, at GPU scope. The overload is chosen where it is used, so cuda_fp16.h's count too.
template <class T>
NVM_FN T fetch_add_data(u64 address, T value) {
    return atomicAdd(reinterpret_cast<T*>(address), value);
}

// The load of a seqlock read: the caller checks the tag afterwards, and discards a racing value.
template <class Word>
NVM_FN void load_data_racy(u64 address, Word& word) {
    load_data(address, word);
}

// Stores a value that is only a guide, so that a racing store does no harm.
NVM_FN void store_byte_racy(u64 address, unsigned char value) { store_data(address, value); }

// Ends the kernel as a fault would.
NVM_FN void trap() { asm volatile("trap;"); }

// Rings a doorbell. Returns whether it last held `previous`, which only the CPU simulator checks.
NVM_FN bool ring(u64 doorbell, u32 value, u64 /*last_value*/, u32 /*previous*/) {
    store_mmio(doorbell, value);
    return true;
}

}  // namespace detail
}  // namespace nvm
