/* SPDX-License-Identifier: BSD-2-Clause */
/* Every call of <nvm/nvm.h>, from C and without a GPU: the host build has the queues. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void a_file_is_read_and_written_at_any_byte(void) {
    char path[] = "/tmp/nvm-calls-XXXXXX", text[1001], found[1001];
    const nvm_open_options writing = {.flags = NVM_OPEN_WRITE};
    const int file = mkstemp(path);
    nvm_handle* handle;
    for (size_t i = 0; i < sizeof text; ++i) text[i] = (char)('a' + i % 23);
    CHECK(write(file, text, sizeof text) == sizeof text);

    SUCCEEDS(nvm_open(path, NULL, &handle));
    CHECK(nvm_size(handle) == 1001 && nvm_block_size(handle) == 512);
    SUCCEEDS(nvm_read(handle, found, 600, 401));
    CHECK(!memcmp(found, text + 401, 600));
    SUCCEEDS(nvm_read(handle, NULL, 0, 1001));
    FAILS(nvm_read(handle, found, 600, 402), NVM_ERROR_INVALID, "past the end");
    FAILS(nvm_write(handle, text, 1, 0), NVM_ERROR_INVALID, "reading only");
    SUCCEEDS(nvm_close(handle));

    SUCCEEDS(nvm_open(path, &writing, &handle));
    SUCCEEDS(nvm_write(handle, "HELLO", 5, 510));
    FAILS(nvm_write(handle, text, ~0ull, 1), NVM_ERROR_INVALID, "past the end");
    SUCCEEDS(nvm_flush(handle));
    memcpy(text + 510, "HELLO", 5);
    CHECK(pread(file, found, sizeof found, 0) == sizeof found && !memcmp(found, text, sizeof text));
    CHECK(!unlink(path) && !close(file));
    FAILS(nvm_close(handle), NVM_ERROR_COMMAND, "deleted");
}

static void a_stripe_is_one_drive(void) {
    const char* names[] = {"emu:size=1M", "emu:size=2M", NULL};
    nvm_handle* handle;
    nvm_queues* queues;
    nvm_u64 words[2];
    SUCCEEDS(nvm_open_stripe(names, 2, NULL, &handle));
    CHECK(nvm_size(handle) == 2 << 20);
    SUCCEEDS(nvm_read(handle, words, sizeof words, 131064));
    CHECK(words[0] == 131065 && words[1] == 131073);
    SUCCEEDS(nvm_queues_create(handle, NULL, &queues));
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
    FAILS(nvm_open_stripe(names, 0, NULL, &handle), NVM_ERROR_USAGE, "empty");
    FAILS(nvm_open_stripe(names, 3, NULL, &handle), NVM_ERROR_USAGE, "null");
    FAILS(nvm_open_stripe(names, ~0u, NULL, &handle), NVM_ERROR_USAGE, "2 to 32 members");
    FAILS(nvm_open_stripe(NULL, 2, NULL, &handle), NVM_ERROR_USAGE, "`names` is a null");
}

static void bad_arguments_are_named(void) {
    const nvm_open_options flags = {.flags = 6}, second = {.nsid = 2};
    const nvm_queue_options path = {.path = 7};
    nvm_handle* handle = (nvm_handle*)&handle;
    nvm_queues* queues = (nvm_queues*)&queues;
    struct nvm_buffer buffer;
    struct nvm_drive drive;
    FAILS(nvm_open("/no/such/file", NULL, &handle), NVM_ERROR_OS, "No such file");
    CHECK(!handle && !nvm_size(handle) && !nvm_block_size(handle));
    FAILS(nvm_open("emu-gpu", NULL, &handle), NVM_ERROR_USAGE, "\nhelp: ");
    FAILS(nvm_open("emu", &flags, &handle), NVM_ERROR_USAGE, "nvm_open_flag");
    FAILS(nvm_open("emu", &second, &handle), NVM_ERROR_INVALID, "namespace 2");
    FAILS(nvm_open(NULL, NULL, &handle), NVM_ERROR_USAGE, "`name` is a null");
    FAILS(nvm_open("emu", NULL, NULL), NVM_ERROR_USAGE, "`handle` is a null");
    FAILS(nvm_flush(NULL), NVM_ERROR_USAGE, "`handle` is a null");
    FAILS(nvm_buffer_alloc(NULL, 1, &buffer), NVM_ERROR_USAGE, "`queues` is a null");
    FAILS(nvm_begin(NULL, NULL, &drive), NVM_ERROR_USAGE, "`queues` is a null");
    SUCCEEDS(nvm_close(NULL));
    SUCCEEDS(nvm_queues_destroy(NULL));

    SUCCEEDS(nvm_open("emu", NULL, &handle));
    FAILS(nvm_read(handle, NULL, 1, 0), NVM_ERROR_USAGE, "`data` is a null");
    FAILS(nvm_queues_create(handle, &path, &queues), NVM_ERROR_USAGE, "7 is no nvm_path");
    CHECK(!queues);
    SUCCEEDS(nvm_close(handle));
}

static void* read_bad_block(void* handle) {
    char byte;
    FAILS(nvm_read(handle, &byte, 1, 3 * 512), NVM_ERROR_COMMAND, "unrecovered read error");
    return NULL;
}

static void each_thread_has_its_own_message(void) {
    const nvm_open_options impatient = {.timeout_ms = 500};
    nvm_handle* handle;
    pthread_t thread;
    char byte;
    SUCCEEDS(nvm_open("emu:drop=1,error-lba=3", &impatient, &handle));
    FAILS(nvm_read(handle, &byte, 1, 0), NVM_ERROR_TIMEOUT, "500ms");
    CHECK(!pthread_create(&thread, NULL, read_bad_block, handle) && !pthread_join(thread, NULL));
    CHECK(strstr(nvm_last_error(), "500ms"));
    SUCCEEDS(nvm_close(handle));
}

static void no_buffer_is_freed_during_a_launch(void) {
    const nvm_queue_options staged = {.path = NVM_PATH_STAGED, .requests = 64};
    nvm_handle* handle;
    nvm_queues* queues;
    enum nvm_path path;
    struct nvm_buffer buffer, copy;
    struct nvm_drive drive;
    /* The CPU's queue has one of its two. */
    SUCCEEDS(nvm_open("emu:size=1M,block=4K,queues=2", NULL, &handle));
    SUCCEEDS(nvm_queues_create(handle, &staged, &queues));
    SUCCEEDS(nvm_close(handle));
    SUCCEEDS(nvm_queues_path(queues, &path));
    CHECK(path == NVM_PATH_STAGED);
    FAILS(nvm_buffer_alloc(queues, ~0ull, &buffer), NVM_ERROR_MEMORY, "memory");
    SUCCEEDS(nvm_buffer_alloc(queues, 5000, &buffer));
    CHECK(buffer.bytes == 5000 && buffer.data % 65536 == 0);
    copy = buffer;

    FAILS(nvm_end(queues), NVM_ERROR_USAGE, "without nvm_begin");
    SUCCEEDS(nvm_begin(queues, NULL, &drive));
    CHECK(drive.blocks == 256 && drive.block_shift == 12);
    FAILS(nvm_begin(queues, NULL, &drive), NVM_ERROR_USAGE, "without nvm_end");
    FAILS(nvm_buffer_free(queues, &buffer), NVM_ERROR_USAGE, "in flight");
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_buffer_free(queues, &buffer));
    CHECK(!buffer.data);
    FAILS(nvm_buffer_free(queues, &copy), NVM_ERROR_USAGE, "it is freed");
    SUCCEEDS(nvm_begin(queues, NULL, &drive));
    SUCCEEDS(nvm_queues_destroy(queues));
}

static void an_array_lasts_until_it_is_closed(void) {
    const nvm_open_options writing = {NVM_OPEN_WRITE, 0, 0};
    nvm_array_options options = {1 << 16, 4096, 0, 0, NVM_ARRAY_WRITE};
    nvm_handle* handle;
    nvm_queues* queues;
    struct nvm_array array, other;
    struct nvm_array_counts counts = {1, 1, 1, 1};
    struct nvm_drive drive;
    SUCCEEDS(nvm_open("emu:size=1M", &writing, &handle));
    SUCCEEDS(nvm_queues_create(handle, NULL, &queues));
    FAILS(nvm_array_create(queues, NULL, &array), NVM_ERROR_USAGE, "`options` is a null");
    SUCCEEDS(nvm_array_create(queues, &options, &array));
    CHECK(array.bytes == (1 << 20) - 4096);
    FAILS(nvm_array_create(queues, &options, &other), NVM_ERROR_INVALID, "would share blocks");
    FAILS(nvm_write(handle, "x", 1, 5000), NVM_ERROR_INVALID, "an array caches them");
    options.flags = 2;
    FAILS(nvm_array_create(queues, &options, &other), NVM_ERROR_USAGE, "no nvm_array_flag");
    SUCCEEDS(nvm_begin(queues, NULL, &drive));
    FAILS(nvm_array_flush(queues, &array), NVM_ERROR_USAGE, "in a launch");
    FAILS(nvm_array_close(queues, &array), NVM_ERROR_USAGE, "in a launch");
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_array_flush(queues, &array));
    SUCCEEDS(nvm_array_count(queues, &array, &counts));
    CHECK(!counts.hits && !counts.misses && !counts.evictions && !counts.write_backs);
    other = array;
    SUCCEEDS(nvm_array_close(queues, &array));
    CHECK(!array.bytes);
    FAILS(nvm_array_close(queues, &other), NVM_ERROR_USAGE, "it is closed");
    SUCCEEDS(nvm_write(handle, "x", 1, 5000));
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
}

static void a_forked_child_is_refused_and_harms_nothing(void) {
    nvm_handle* handle;
    nvm_queues* queues;
    struct nvm_drive drive;
    nvm_u64 word;
    int status;
    SUCCEEDS(nvm_open("emu", NULL, &handle));
    SUCCEEDS(nvm_queues_create(handle, NULL, &queues));
    if (!fork()) {
        FAILS(nvm_read(handle, &word, 8, 0), NVM_ERROR_UNSUPPORTED, "after fork");
        FAILS(nvm_begin(queues, NULL, &drive), NVM_ERROR_UNSUPPORTED, "after fork");
        FAILS(nvm_queues_destroy(queues), NVM_ERROR_UNSUPPORTED, "after fork");
        FAILS(nvm_close(handle), NVM_ERROR_UNSUPPORTED, "after fork");
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    SUCCEEDS(nvm_read(handle, &word, 8, 64));
    CHECK(word == 65);
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
}

int main(void) {
    CHECK(!setenv("NVM_TEST_HOST_BUILD", "1", 1) && !*nvm_last_error());
    a_file_is_read_and_written_at_any_byte();
    a_stripe_is_one_drive();
    bad_arguments_are_named();
    each_thread_has_its_own_message();
    no_buffer_is_freed_during_a_launch();
    an_array_lasts_until_it_is_closed();
    a_forked_child_is_refused_and_harms_nothing();
    puts(nvm_version());
    return 0;
}
