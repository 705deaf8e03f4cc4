/* SPDX-License-Identifier: BSD-2-Clause */
/* Every name of the last release's C interface. Its argument is the stored stripe. */
#include <nvm/ioctl.h>
#include <nvm/nvm.h>

#include "../../capi/tests/check.h"

#define HOLDS(condition) _Static_assert(condition, "it has changed")

HOLDS(NVM_IOCTL_LEGACY_MAP_HOST == 0x40188001);
HOLDS(NVM_IOCTL_LEGACY_MAP_GPU == 0x40188002);
HOLDS(NVM_IOCTL_LEGACY_UNMAP == 0x40088003);
HOLDS(NVM_IOCTL_INFO == 0x80208010);
HOLDS(NVM_IOCTL_PIN == 0xc0288011);
HOLDS(NVM_IOCTL_UNPIN == 0x40088012);
HOLDS(NVM_IOCTL_STOP_DMA == 0x8013);
HOLDS(NVM_IOCTL_ALLOW_DMA == 0x8014);
HOLDS(sizeof(struct nvm_drive) == 256 && sizeof(struct nvm_buffer) == 32);
HOLDS(sizeof(struct nvm_array) == 384 && sizeof(struct nvm_array_counts) == 32);
HOLDS(sizeof(nvm_open_options) == 16 && sizeof(nvm_queue_options) == 16);
HOLDS(sizeof(nvm_array_options) == 32 && NVM_OPEN_WRITE == 1 && NVM_ARRAY_WRITE == 1);
HOLDS(NVM_PATH_AUTO == 0 && NVM_PATH_DIRECT == 1 && NVM_PATH_STAGED == 2);
HOLDS(NVM_SUCCESS == 0 && NVM_ERROR_USAGE == 1 && NVM_ERROR_INVALID == 2);
HOLDS(NVM_ERROR_UNSUPPORTED == 3 && NVM_ERROR_MEMORY == 4 && NVM_ERROR_OS == 5);
HOLDS(NVM_ERROR_GPU == 6 && NVM_ERROR_COMMAND == 7 && NVM_ERROR_TIMEOUT == 8);
HOLDS(NVM_ERROR_CONTROLLER == 9 && NVM_ERROR_INTERNAL == 10);

int main(int count, char** arguments) {
    const char* names[] = {"emu:size=1M", "emu:size=1M"};
    const nvm_open_options writing = {.flags = NVM_OPEN_WRITE, .nsid = 1, .timeout_ms = 30000};
    const nvm_queue_options staged = {
        .path = NVM_PATH_STAGED, .requests = 32, .request_bytes = 512};
    const nvm_array_options part = {
        .cache_bytes = 1 << 16, .offset = 512, .bytes = 1024, .line_bytes = 512, .flags = 1};
    nvm_handle* handle;
    nvm_queues* queues;
    enum nvm_path path;
    struct nvm_array array;
    struct nvm_array_counts counts;
    struct nvm_buffer buffer;
    struct nvm_drive drive;
    nvm_u64 words[3072];

    CHECK(count == 2 && *nvm_version());
    SUCCEEDS(nvm_open(arguments[1], NULL, &handle));
    CHECK(nvm_size(handle) == sizeof words && nvm_block_size(handle) == 512);
    SUCCEEDS(nvm_read(handle, words, sizeof words, 0));
    for (nvm_u32 i = 0; i < 3072; ++i) CHECK(words[i] == 8 * i + 1);
    CHECK(nvm_write(handle, words, 8, 0) == NVM_ERROR_INVALID && *nvm_last_error());
    SUCCEEDS(nvm_close(handle));

    SUCCEEDS(nvm_open_stripe(names, 2, &writing, &handle));
    SUCCEEDS(nvm_write(handle, words, 8, 0));
    SUCCEEDS(nvm_flush(handle));
    SUCCEEDS(nvm_queues_create(handle, &staged, &queues));
    SUCCEEDS(nvm_queues_path(queues, &path));
    SUCCEEDS(nvm_buffer_alloc(queues, 4096, &buffer));
    SUCCEEDS(nvm_array_create(queues, &part, &array));
    SUCCEEDS(nvm_begin(queues, (struct CUstream_st*)NULL, &drive));
    CHECK(path == NVM_PATH_STAGED && drive.blocks == 4096 && drive.block_shift == 9);
    CHECK(buffer.data && buffer.bytes == 4096 && array.bytes == 1024);
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_array_flush(queues, &array));
    SUCCEEDS(nvm_array_count(queues, &array, &counts));
    CHECK(counts.hits + counts.misses + counts.evictions + counts.write_backs == 0);
    SUCCEEDS(nvm_array_close(queues, &array));
    SUCCEEDS(nvm_buffer_free(queues, &buffer));
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
    return 0;
}
