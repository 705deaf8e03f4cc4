// SPDX-License-Identifier: BSD-2-Clause
// Every name of the last release's device headers. With a GPU, it also runs.
#include <nvm/array.cuh>
#include <nvm/device.cuh>

#include "../../capi/tests/check.h"

static_assert(NVM_OK == 0 && NVM_DRIVE_ERROR == 1 && NVM_BAD_RANGE == 2 && NVM_BAD_BOUNDS == 3);
static_assert(NVM_BAD_ALIGNMENT == 4 && NVM_BAD_BUFFER == 5 && NVM_BAD_COMPLETION == 6);
static_assert(NVM_READ_ONLY == 7 && NVM_WRONG_PATH == 8 && NVM_TIMEOUT == 9 && NVM_STALLED == 10);
static_assert(NVM_STRAY == 11 && NVM_ABORTED == 12 && NVM_INTERNAL == 13);
static_assert(sizeof(nvm::Completion) == 16);

__device__ nvm::Completion completion;

// Copies block 1 to blocks 2 and 3.
__global__ void requests(nvm::Drive drive, nvm::Buffer buffer) {
    nvm::Request request = nvm::submit_read(drive, 1, 1, buffer, 0, &completion);
    while (!nvm::test(drive, request)) continue;
    const nvm::Status status = nvm::wait(drive, request);
    if (!status.ok() || status.code() != NVM_OK || status.nvme() || !buffer.data) return;
    request = nvm::submit_write(drive, 2, 1, buffer, 0, &completion);
    nvm::wait(drive, request);
    request = nvm::submit_flush(drive, &completion);
    nvm::wait(drive, request);
    nvm::read(drive, 2, buffer.bytes >> drive.block_shift, buffer, 0);
    nvm::write(drive, drive.blocks - 1, 1, buffer, 0);
    nvm::flush(drive);
}

// Stores the sum of the first two words at words 2 and 3.
__global__ void accesses(nvm::Array<nvm_u64> words) {
    nvm_u64 first, second, sum = 0;
    words.prefetch(0);
    words.prefetch(0, words.size());
    words.for_each(0, 2, [&](nvm_u64, nvm_u64 word) { sum += word; });
    sum += __shfl_xor_sync(~0u, sum, 1);
    if (threadIdx.x || !words.get(0, first).ok() || !words.read(1, 1, &second).ok()) return;
    words.set(2, words[0] + second);
    words.write(3, 1, &sum);
    words.flush();
}

int main() {
    const nvm_open_options writing = {NVM_OPEN_WRITE, 0, 0};
    const nvm_array_options options = {1 << 16, 0, 512, 0, NVM_ARRAY_WRITE};
    nvm_handle* handle;
    nvm_queues* queues;
    nvm::Buffer buffer;
    nvm::Drive drive;
    nvm_array array;
    nvm_u64 words[256];
    SUCCEEDS(nvm_open("emu:size=2K", &writing, &handle));
    SUCCEEDS(nvm_queues_create(handle, nullptr, &queues));
    SUCCEEDS(nvm_buffer_alloc(queues, 512, &buffer));
    SUCCEEDS(nvm_array_create(queues, &options, &array));
    SUCCEEDS(nvm_begin(queues, nullptr, &drive));
    requests<<<1, 1>>>(drive, buffer);
    accesses<<<1, 32>>>(array);
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_read(handle, words, sizeof words, 0));
    CHECK(words[2] == 10 && words[3] == 10 && words[128] == 513 && words[192] == 513);
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
}
