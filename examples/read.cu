// A kernel reads a file or a drive, 4 KiB a thread, and adds up its first bytes.
//     nvcc -arch=native read.cu $(pkg-config --cflags --libs nvm-gpu) -o read && ./read FILE
#include <nvm/nvm.h>

#include <algorithm>
#include <cstdio>
#include <nvm/device.cuh>

__device__ unsigned long long total;

__global__ void sum(nvm::Drive drive, nvm::Buffer buffer) {
    const nvm_u64 start = (blockIdx.x * blockDim.x + threadIdx.x) * 4096ull;
    if (start >= buffer.bytes) return;
    const unsigned bytes = min(4096ull, buffer.bytes - start), shift = drive.block_shift;
    if (!nvm::read(drive, start >> shift, bytes >> shift, buffer, start).ok()) return;
    nvm_u64 own = 0;
    for (unsigned i = 0; i < bytes; ++i) own += ((unsigned char*)buffer.data)[start + i];
    atomicAdd(&total, own);
}

int fail(const char* why) { return fprintf(stderr, "error: %s\n", why), 1; }

int main(int argc, char** argv) {
    nvm_handle* handle;
    nvm_queues* queues;
    nvm::Buffer buffer;
    nvm::Drive drive;
    if (nvm_open(argc > 1 ? argv[1] : "emu", nullptr, &handle)) return fail(nvm_last_error());
    const nvm_u64 block = nvm_block_size(handle), size = std::min(nvm_size(handle), 64ull << 20);
    if (nvm_queues_create(handle, nullptr, &queues) ||
        nvm_buffer_alloc(queues, (size + block - 1) / block * block, &buffer) ||
        nvm_begin(queues, nullptr, &drive))
        return fail(nvm_last_error());
    sum<<<size / (128 * 4096) + 1, 128>>>(drive, buffer);
    if (cudaError_t error = cudaGetLastError()) return fail(cudaGetErrorString(error));
    if (nvm_end(queues)) return fail(nvm_last_error());
    nvm_u64 result = 0;
    cudaMemcpyFromSymbol(&result, total, sizeof result);
    printf("sum: %llu\n", result);
}
