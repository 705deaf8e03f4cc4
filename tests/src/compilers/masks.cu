// Two divergent calls each make a group of the lanes that arrive, branch, and then use its mask.
// With PLAIN_MATCH the group comes from CUDA's own call, whose result some assemblers take to be
// uniform.
#include "nvm/detail/group.cuh"

using namespace nvm::detail;

#ifdef __CUDACC__
NVM_FN void call(u32* words, u64 key) {
#ifdef PLAIN_MATCH
    const Group group = {__match_any_sync(__activemask(), key)};
#else
    const Group group = Group::labeled_partition(Site::kSubmit, key);
#endif
    if (words[threadIdx.x] && !atomicCAS(words + 128, 0, 1)) words[129] = 1;
    words[256 + threadIdx.x] |= __match_any_sync(group.lanes, u64{threadIdx.x} / 4) & ~group.lanes;
}

extern "C" __global__ void masks(u32* words, u64 key, u32 rounds) {
    if (threadIdx.x >= rounds) return;
    for (u32 round = 0; round < rounds; ++round) {
        const u32 choice = words[512 + threadIdx.x + round];
        if (choice >> 31) {
            call(words, key);
        } else if (choice >> 30) {
            __nanosleep(choice % 500);
            call(words + 1, key);
        }
        if (choice % 61 == 0) return;
    }
}
#endif
