/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The calls of <nvm/nvm.h> that need a GPU, on a library that was built with the feature
 * `simulator`. Host memory is that GPU's memory.
 */
#define _POSIX_C_SOURCE 200809L

#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void no_buffer_is_freed_during_a_launch(void) {
    const nvm_queue_options staged = {.path = NVM_PATH_STAGED, .requests = 64};
    nvm_handle* handle;
    nvm_queues* queues;
    enum nvm_path path;
    nvm_info info = {.size = sizeof info};
    struct nvm_buffer buffer, copy;
    struct nvm_drive drive;
    /* The CPU's queue has one of its two. */
    SUCCEEDS(nvm_open("emu:size=1M,block=4K,queues=2", NULL, &handle));
    SUCCEEDS(nvm_queues_create(handle, &staged, &queues));
    SUCCEEDS(nvm_close(handle));
    SUCCEEDS(nvm_queues_path(queues, &path));
    SUCCEEDS(nvm_queues_info(queues, &info));
    CHECK(path == NVM_PATH_STAGED && info.path == NVM_PATH_STAGED);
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
    SUCCEEDS(nvm_begin_async(queues, NULL, &drive));
    FAILS(nvm_queues_check(queues), NVM_ERROR_USAGE, "in a launch");
    SUCCEEDS(nvm_end(queues));
    SUCCEEDS(nvm_queues_check(queues));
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

static void a_stale_copy_names_nothing_that_is_made_later(void) {
    const nvm_array_options options = {.cache_bytes = 1 << 16};
    nvm_handle* handle;
    nvm_queues* queues;
    struct nvm_array array, old_array;
    struct nvm_buffer buffer, old_buffer;
    SUCCEEDS(nvm_open("emu:size=1M", NULL, &handle));
    SUCCEEDS(nvm_queues_create(handle, NULL, &queues));
    SUCCEEDS(nvm_array_create(queues, &options, &array));
    SUCCEEDS(nvm_buffer_alloc(queues, 4096, &buffer));
    for (int round = 0; round < 20; ++round) {
        old_array = array;
        old_buffer = buffer;
        SUCCEEDS(nvm_array_close(queues, &array));
        SUCCEEDS(nvm_array_create(queues, &options, &array));
        FAILS(nvm_array_close(queues, &old_array), NVM_ERROR_USAGE, "it is closed");
        SUCCEEDS(nvm_buffer_free(queues, &buffer));
        SUCCEEDS(nvm_buffer_alloc(queues, 4096, &buffer));
        FAILS(nvm_buffer_free(queues, &old_buffer), NVM_ERROR_USAGE, "it is freed");
    }
    SUCCEEDS(nvm_queues_destroy(queues));
    SUCCEEDS(nvm_close(handle));
}

static void a_kernel_gathers_rows_and_reads_a_range(void) {
    const char* names[] = {"emu:size=1M", "emu:size=1M"};
    const nvm_table_options options = {
        .size = sizeof options, .row_bytes = 8, .cache_bytes = 1 << 16};
    const nvm_gather_options async = {.size = sizeof async, .flags = NVM_GATHER_ASYNC};
    const long long indices[] = {20000, 0, -1};
    nvm_u64 words[3];
    nvm_info info = {.size = sizeof info};
    struct nvm_array_counts counts;
    nvm_handle* handle;
    nvm_table* table;
    SUCCEEDS(nvm_open_stripe(names, 2, NULL, &handle));
    SUCCEEDS(nvm_read_device(handle, words, sizeof words, 131064, NULL));
    CHECK(words[0] == 131065 && words[2] == 131081);
    SUCCEEDS(nvm_drive_info(handle, &info));
    CHECK(info.path == NVM_PATH_DIRECT && *info.reason);

    SUCCEEDS(nvm_table_open(handle, &options, &table));
    SUCCEEDS(nvm_gather(table, indices, 2, words, NULL, NULL));
    SUCCEEDS(nvm_table_count(table, &counts));
    CHECK(words[0] == 160001 && words[1] == 1 && counts.misses == 2);
    SUCCEEDS(nvm_gather(table, indices, 3, words, &async, NULL));
    FAILS(nvm_table_check(table), NVM_ERROR_INDEX, "index -1, at position 2");
    SUCCEEDS(nvm_gather(table, indices, 3, words, &async, NULL));
    FAILS(nvm_table_close(table), NVM_ERROR_INDEX, "index -1, at position 2");
    SUCCEEDS(nvm_close(handle));
}

static void a_warm_file_is_read_in_place(const char* path) {
    const nvm_drive_options tuning = {.size = sizeof tuning, .threads = 1, .pin_bytes = 1 << 30};
    const nvm_table_options options = {.size = sizeof options, .row_bytes = 3, .offset = 1};
    const nvm_gather_options padded = {
        .size = sizeof padded, .flags = NVM_GATHER_PADDING, .padding_index = (nvm_u64)-1};
    const long long indices[] = {-1, 0};
    nvm_stats stats = {.size = sizeof stats};
    nvm_handle* handle;
    nvm_table* table;
    char rows[6] = "......";
    SUCCEEDS(nvm_open_with(&path, 1, &tuning, &handle));
    SUCCEEDS(nvm_table_open(handle, &options, &table));
    SUCCEEDS(nvm_table_warm(table, 1));
    SUCCEEDS(nvm_gather(table, indices, 2, rows, &padded, NULL));
    SUCCEEDS(nvm_table_stats(table, &stats));
    CHECK(!memcmp(rows, "\0\0\0ELF", 6) && stats.page_cache && !stats.drive && stats.pinned);
    SUCCEEDS(nvm_table_close(table));
    SUCCEEDS(nvm_close(handle));
}

static void a_new_file_takes_rows_and_ranges(nvm_u32 flags) {
    const nvm_table_options options = {.size = sizeof options, .row_bytes = 2};
    const nvm_gather_options how = {.size = sizeof how, .flags = flags};
    const long long indices[] = {3, 0, 3};
    int offsets[] = {6, 0}, lengths[] = {2, 5}, places[] = {5, 0};
    nvm_ranges ranges = {.size = sizeof ranges, .count = 2, .flags = flags, .index_bytes = 4};
    char path[64], text[8] = "";
    nvm_handle *handle, *second;
    nvm_table* table;
    ranges.offsets = (nvm_u64)offsets;
    ranges.lengths = (nvm_u64)lengths;
    snprintf(path, sizeof path, "/tmp/nvm-gpu-%d.bin", (int)getpid());
    SUCCEEDS(nvm_create(path, 3, NULL, &handle));
    FAILS(nvm_create(path, 3, NULL, &second), NVM_ERROR_OS, "exists");
    SUCCEEDS(nvm_resize(handle, 8));
    SUCCEEDS(nvm_table_open(handle, &options, &table));
    SUCCEEDS(nvm_write_device(handle, "xyz", 3, 2, NULL));
    SUCCEEDS(nvm_scatter(table, indices, 3, "aabbcc", &how, NULL));
    SUCCEEDS(nvm_table_flush(table));
    SUCCEEDS(nvm_read_ranges(handle, &ranges, text, 7, NULL));
    SUCCEEDS(nvm_check(handle));
    CHECK(!strcmp(text, "ccbbxyz"));
    ranges.places = (nvm_u64)places;
    SUCCEEDS(nvm_write_ranges(handle, &ranges, "1234567", 7, NULL));
    SUCCEEDS(nvm_read(handle, text, 8, 0));
    CHECK(!memcmp(text, "12345\00067", 8));
    ranges.flags &= ~NVM_GATHER_ASYNC;
    FAILS(nvm_read_ranges(handle, &ranges, text, 6, NULL), NVM_ERROR_INDEX, "does not fit");
    SUCCEEDS(nvm_table_close(table));
    SUCCEEDS(nvm_close(handle));
    CHECK(!unlink(path));
}

static void a_range_spans_concatenated_files(const char* path) {
    const char* paths[] = {path, path};
    nvm_ranges ranges = {.size = sizeof ranges, .count = 1, .index_bytes = 8};
    nvm_u64 starts[2], offset, length = 5;
    nvm_handle* handle;
    struct stat file;
    char bytes[5];
    CHECK(!stat(path, &file));
    FAILS(nvm_concat(paths, 0, NULL, NULL, &handle), NVM_ERROR_USAGE, "is empty");
    SUCCEEDS(nvm_concat(paths, 2, NULL, starts, &handle));
    CHECK(starts[0] == 0 && starts[1] == (nvm_u64)file.st_size);
    offset = starts[1] - 1;
    ranges.offsets = (nvm_u64)&offset;
    ranges.lengths = (nvm_u64)&length;
    SUCCEEDS(nvm_read_ranges(handle, &ranges, bytes, sizeof bytes, NULL));
    CHECK(!memcmp(bytes + 2, "ELF", 3));
    SUCCEEDS(nvm_close(handle));
}

static void a_checkpoint_is_saved_listed_loaded_and_gathered_from(nvm_u32 flags) {
    const char* const metadata[] = {"step", "7", NULL};
    const nvm_u64 shape[] = {3, 2};
    const long long index = 2;
    short values[] = {1, 2, 3, 4, 5, 6}, found[6] = {0};
    nvm_tensor tensor = {"weight", NULL, sizeof values, "int16", NULL, 2};
    nvm_tensor_info info = {.size = sizeof info};
    nvm_checkpoint* checkpoint;
    nvm_table* table;
    char path[64];
    snprintf(path, sizeof path, "/tmp/nvm-gpu-%d.safetensors", (int)getpid());
    tensor.data = values;
    FAILS(nvm_checkpoint_save(path, &tensor, 1, NULL, flags, NULL), NVM_ERROR_USAGE, "`shape`");
    tensor.shape = shape;
    SUCCEEDS(nvm_checkpoint_save(path, &tensor, 1, metadata, flags, NULL));
    SUCCEEDS(nvm_checkpoint_open(path, NULL, NULL, &checkpoint));
    CHECK(!strcmp(nvm_checkpoint_name(checkpoint, 0), "weight"));
    CHECK(!nvm_checkpoint_name(checkpoint, 1) && !nvm_checkpoint_metadata(checkpoint, "other"));
    CHECK(!strcmp(nvm_checkpoint_metadata(checkpoint, "step"), "7"));
    FAILS(nvm_checkpoint_info(checkpoint, "bias", &info), NVM_ERROR_INVALID, "it has 1: weight");
    SUCCEEDS(nvm_checkpoint_info(checkpoint, "weight", &info));
    CHECK(!strcmp(info.dtype, "int16") && info.rank == 2 && info.shape[0] == 3);
    CHECK(!strcmp(info.file, path) && info.offset % 8 == 0 && info.length == sizeof values);
    tensor.data = found;
    SUCCEEDS(nvm_checkpoint_load(checkpoint, &tensor, 1, flags, NULL));
    CHECK(!memcmp(found, values, sizeof values));
    tensor.bytes = 2;
    FAILS(nvm_checkpoint_load(checkpoint, &tensor, 1, flags, NULL), NVM_ERROR_INVALID, "12 bytes");
    SUCCEEDS(nvm_checkpoint_table(checkpoint, "weight", 0, &table));
    SUCCEEDS(nvm_gather(table, &index, 1, found, NULL, NULL));
    CHECK(found[0] == 5 && found[1] == 6);
    SUCCEEDS(nvm_table_close(table));
    SUCCEEDS(nvm_checkpoint_close(checkpoint));
    CHECK(!unlink(path));
}

static void a_stack_s_rows_are_used_in_their_slots(nvm_u32 flags) {
    const nvm_stack_part parts[] = {{0, 8}, {0, 8}, {1, 8}}, unordered[] = {{1, 8}};
    const nvm_u64 offsets[] = {0, 800, 64, 4000, 8, 128};
    const nvm_gather_options options = {.size = sizeof options, .flags = flags};
    const long long indices[] = {1, 0, 1, 2};
    const void *pairs, *singles;
    nvm_u64 slots[4], count;
    struct nvm_array_counts counts;
    nvm_handle* handle;
    nvm_table* table;
    SUCCEEDS(nvm_open("emu", NULL, &handle));
    FAILS(nvm_table_stack(handle, unordered, 1, offsets, 2, 4096, &table), NVM_ERROR_USAGE,
          "order");
    SUCCEEDS(nvm_table_stack(handle, parts, 3, offsets, 2, 4096, &table));
    SUCCEEDS(nvm_table_slots(table, 0, flags, &pairs, &count));
    SUCCEEDS(nvm_table_slots(table, 1, flags, &singles, &count));
    FAILS(nvm_table_slots(table, 2, flags, &singles, &count), NVM_ERROR_USAGE, "no tensor 2");
    SUCCEEDS(nvm_prefetch(table, indices, 1, &options, NULL));
    SUCCEEDS(nvm_acquire(table, indices, 3, slots, &options, NULL));
    CHECK(count == 2 && slots[0] == slots[2] && slots[0] + slots[1] == 1);
    /* Each word of the test pattern holds its own offset, plus one. */
    CHECK(((const nvm_u64*)pairs)[2 * slots[0]] == 4001);
    CHECK(((const nvm_u64*)pairs)[2 * slots[1] + 1] == 801);
    CHECK(((const nvm_u64*)singles)[slots[0]] == 129);
    SUCCEEDS(nvm_table_count(table, &counts));
    CHECK(counts.misses == 2);
    FAILS(nvm_acquire(table, indices, 4, slots, &options, NULL), NVM_ERROR_INDEX, "index 2");
    SUCCEEDS(nvm_table_close(table));
    SUCCEEDS(nvm_close(handle));
}

/* The child runs first of all, since the simulator's threads would not follow a fork. */
static void an_unchecked_scatter_arrives_at_exit(void) {
    static long long indices[2000], rows[2000][64];
    const nvm_table_options options = {.size = sizeof options, .row_bytes = sizeof *rows};
    const nvm_gather_options async = {.size = sizeof async, .flags = NVM_GATHER_ASYNC};
    char path[64];
    nvm_handle* handle;
    nvm_table* table;
    int row, status;
    sprintf(path, "/tmp/nvm-exit-%d", (int)getpid());
    if (fork() == 0) {
        for (row = 0; row < 2000; row++) rows[row][0] = 1 + (indices[row] = row);
        SUCCEEDS(nvm_create(path, sizeof rows, NULL, &handle));
        SUCCEEDS(nvm_table_open(handle, &options, &table));
        SUCCEEDS(nvm_scatter(table, indices, 2000, rows, &async, NULL));
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    SUCCEEDS(nvm_open(path, NULL, &handle));
    SUCCEEDS(nvm_read(handle, rows, sizeof rows, 0));
    for (row = 0; row < 2000; row++) CHECK(rows[row][0] == 1 + row);
    SUCCEEDS(nvm_close(handle));
    CHECK(!unlink(path));
}

int main(void) {
    an_unchecked_scatter_arrives_at_exit();
    a_new_file_takes_rows_and_ranges(0);
    a_new_file_takes_rows_and_ranges(NVM_GATHER_ASYNC);
    a_new_file_takes_rows_and_ranges(NVM_GATHER_HOST);
    no_buffer_is_freed_during_a_launch();
    an_array_lasts_until_it_is_closed();
    a_forked_child_is_refused_and_harms_nothing();
    a_stale_copy_names_nothing_that_is_made_later();
    a_kernel_gathers_rows_and_reads_a_range();
    a_warm_file_is_read_in_place("/proc/self/exe");
    a_range_spans_concatenated_files("/proc/self/exe");
    a_checkpoint_is_saved_listed_loaded_and_gathered_from(0);
    a_checkpoint_is_saved_listed_loaded_and_gathered_from(NVM_GATHER_HOST);
    a_stack_s_rows_are_used_in_their_slots(0);
    a_stack_s_rows_are_used_in_their_slots(NVM_GATHER_HOST);
    return 0;
}
