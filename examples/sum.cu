// A kernel adds up all the bytes of a file or a drive, through a cache of a sixteenth of its size.
//     nvcc -arch=native sum.cu $(pkg-config --cflags --libs nvm-gpu) -o sum && ./sum FILE
#include <nvm/nvm.h>

#include <algorithm>
#include <cstdio>
#include <nvm/array.cuh>

constexpr nvm_u64 kLine = 4096, kSpan = 32 * kLine;

__device__ unsigned long long total;

// Each warp takes 32 lines at a time, and each of its lanes starts the read of one.
__global__ void __launch_bounds__(128, 8) sum(nvm::Array<unsigned char> bytes) {
    const nvm_u64 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const nvm_u64 warps = gridDim.x * blockDim.x / 32;
    nvm_u64 own = 0;
    const auto add = [&](nvm_u64, unsigned char byte) { own += byte; };
    for (nvm_u64 first = warp * kSpan; first < bytes.size(); first += warps * kSpan) {
        bytes.prefetch(first + threadIdx.x % 32 * kLine);
        if (!bytes.for_each(first, min(kSpan, bytes.size() - first), add).ok()) return;
    }
    atomicAdd(&total, own);
}

int fail(const char* why) { return fprintf(stderr, "error: %s\n", why), 1; }

int main(int argc, char** argv) {
    nvm_handle* handle;
    nvm_queues* queues;
    nvm_array array;
    nvm::Drive drive;
    if (nvm_open(argc > 1 ? argv[1] : "emu", nullptr, &handle)) return fail(nvm_last_error());
    nvm_array_options options = {};
    options.cache_bytes = std::clamp(nvm_size(handle) / 16, 8 * kLine, 1ull << 30);
    if (nvm_queues_create(handle, nullptr, &queues) || nvm_array_create(queues, &options, &array) ||
        nvm_begin(queues, nullptr, &drive))
        return fail(nvm_last_error());
    // Half of the cache is enough for all that the warps prefetch.
    sum<<<options.cache_bytes / (2 * 4 * kSpan) + 1, 4 * 32>>>(array);
    if (cudaError_t error = cudaGetLastError()) return fail(cudaGetErrorString(error));
    nvm_array_counts counts;
    if (nvm_end(queues) || nvm_array_count(queues, &array, &counts)) return fail(nvm_last_error());
    nvm_u64 result = 0;
    cudaMemcpyFromSymbol(&result, total, sizeof result);
    fprintf(stderr, "%llu lines read, %llu evicted\n", counts.misses, counts.evictions);
    printf("sum: %llu\n", result);
}
