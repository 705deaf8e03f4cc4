// SPDX-License-Identifier: BSD-2-Clause
// The C interface with kernels of CUDA's runtime. It needs a GPU.
#include <nvm/device.cuh>

#include "check.h"

constexpr nvm_u64 kBlocks = 4096;

__global__ void move(nvm::Drive drive, nvm::Buffer buffer, nvm_u64 first, bool write) {
    const nvm_u64 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (write) {
        nvm::write(drive, first + i, 1, buffer, i * 512);
    } else {
        nvm::read(drive, first + i, 1, buffer, i * 512);
    }
}

// Each block takes a queue twice, in the same storage. Its threads are no whole number of warps,
// and every third leaves at once. The others read a block by a command of their own, and a word of
// it by pread.
__global__ void read_in_blocks(nvm::Drive drive, nvm::Buffer buffer, nvm::Completion* completions,
                               unsigned* matches) {
    __shared__ nvm::BlockQueue::Storage storage;
    const unsigned i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    for (unsigned turn = 0; turn < 2; ++turn) {
        const nvm::BlockQueue queue(drive, storage);
        if (i % 3 == 0) continue;
        nvm::Command read;
        read.opcode = 2;
        read.cdw10 = i + turn;
        nvm::BlockRequest request =
            nvm::submit_command(queue, read, buffer, i * 512, 512, completions + i);
        nvm_u64 word = 0;
        if (!nvm::pread(queue, &word, 8, (i + turn) * 512).ok() | !nvm::wait(queue, request).ok())
            continue;
        const nvm_u64 sent = *reinterpret_cast<nvm_u64*>(buffer.data + i * 512);
        if (word == (i + turn) * 512 + 1 && sent == word) atomicAdd(matches, 1);
    }
}

int main() {
    const nvm_open_options writing = {NVM_OPEN_WRITE, 0, 0};
    nvm_handle* handle;
    nvm_queues* queues;
    nvm::Buffer buffer;
    nvm::Drive drive;
    cudaStream_t stream;
    cudaGraph_t graph;
    nvm_u64 word;
    CHECK(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    SUCCEEDS(nvm_open("emu:error-lba=100000,latency=20ms", &writing, &handle));
    SUCCEEDS(nvm_queues_create(handle, nullptr, &queues));
    SUCCEEDS(nvm_buffer_alloc(queues, kBlocks * 512, &buffer));

    // The kernel ignores the failure.
    SUCCEEDS(nvm_begin(queues, stream, &drive));
    move<<<kBlocks / 128, 128, 0, stream>>>(drive, buffer, 99000, false);
    FAILS(nvm_end(queues), NVM_ERROR_COMMAND, "read at block 100000 of emu failed");

    // Two kernels in one launch copy blocks, and the CPU finds the copy.
    SUCCEEDS(nvm_begin(queues, stream, &drive));
    move<<<kBlocks / 128, 128, 0, stream>>>(drive, buffer, 0, false);
    move<<<kBlocks / 128, 128, 0, stream>>>(drive, buffer, kBlocks, true);
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_read(handle, &word, 8, 2 * kBlocks * 512 - 8));
    CHECK(word == kBlocks * 512 - 7);

    // There are more blocks than queues.
    nvm::Completion* completions;
    unsigned *counter, matches;
    CHECK(!cudaMalloc(&completions, kBlocks * sizeof *completions) && !cudaMalloc(&counter, 4));
    CHECK(!cudaMemsetAsync(counter, 0, 4, stream));
    SUCCEEDS(nvm_begin(queues, stream, &drive));
    read_in_blocks<<<60, dim3(7, 9), 0, stream>>>(drive, buffer, completions, counter);
    SUCCEEDS(nvm_end(queues));
    CHECK(!cudaMemcpy(&matches, counter, 4, cudaMemcpyDeviceToHost) && matches == 2 * 60 * 42);

    CHECK(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    FAILS(nvm_begin(queues, stream, &drive), NVM_ERROR_UNSUPPORTED, "CUDA graph");
    CHECK(!cudaStreamEndCapture(stream, &graph));

    // A range and rows reach the caller's own memory.
    const nvm_table_options rows = {sizeof rows, 8, 0, 0, 0};
    nvm_table* table;
    nvm_u64* words;
    CHECK(!cudaMalloc(&words, 16));
    SUCCEEDS(nvm_table_open(handle, &rows, &table));
    SUCCEEDS(nvm_read_device(handle, words, 8, 16, stream));
    SUCCEEDS(nvm_gather(table, words, 1, words + 1, nullptr, stream));
    CHECK(!cudaMemcpy(&word, words + 1, 8, cudaMemcpyDeviceToHost) && word == 17 * 8 + 1);
    SUCCEEDS(nvm_table_close(table));

    // Destroying the queues waits for a kernel that is running.
    SUCCEEDS(nvm_begin(queues, cudaStreamPerThread, &drive));
    move<<<kBlocks / 128, 128, 0, cudaStreamPerThread>>>(drive, buffer, 2 * kBlocks, true);
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_read(handle, &word, 8, 2 * kBlocks * 512));
    CHECK(word == 1);
    SUCCEEDS(nvm_close(handle));
    CHECK(!cudaDeviceSynchronize());
}
