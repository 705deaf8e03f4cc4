/* SPDX-License-Identifier: BSD-2-Clause */
/* The calls of <nvm/nvm.h> that need no GPU. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <pthread.h>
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
    FAILS(nvm_close(handle), NVM_ERROR_OS, "deleted");
}

static void a_stripe_is_one_drive(void) {
    const char* names[] = {"emu:size=1M", "emu:size=2M", NULL};
    nvm_handle* handle;
    nvm_u64 words[2];
    SUCCEEDS(nvm_open_stripe(names, 2, NULL, &handle));
    CHECK(nvm_size(handle) == 2 << 20);
    SUCCEEDS(nvm_read(handle, words, sizeof words, 131064));
    CHECK(words[0] == 131065 && words[1] == 131073);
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

static void a_failure_has_its_codes_and_a_lasting_message(void) {
    nvm_handle* handle;
    const char* message;
    char byte;
    FAILS(nvm_open("/no/such/file", NULL, &handle), NVM_ERROR_OS, "No such file");
    CHECK(nvm_last_errno() == ENOENT && !nvm_last_nvme_status());
    message = nvm_last_error();
    SUCCEEDS(nvm_open("emu:error-lba=0", NULL, &handle));
    FAILS(nvm_read(handle, &byte, 1, 0), NVM_ERROR_COMMAND, "unrecovered");
    CHECK(!nvm_last_errno() && nvm_last_nvme_status() == 0x281 && strstr(message, "unrecovered"));
    CHECK(!strcmp(nvm_result_name(NVM_ERROR_TIMEOUT), "NVM_ERROR_TIMEOUT"));
    SUCCEEDS(nvm_close(handle));
}

static void the_cpu_gathers_and_options_of_another_size_are_refused(void) {
    nvm_table_options options = {.size = sizeof options + 8, .row_bytes = 8, .offset = 4096};
    const nvm_gather_options host = {.size = sizeof host,
                                     .flags = NVM_GATHER_HOST,
                                     .index_bytes = sizeof(short),
                                     .out_stride = 16};
    const short indices[] = {2, 0, -1};
    nvm_u64 rows[6] = {0};
    nvm_info info = {.size = sizeof info};
    nvm_handle* handle;
    nvm_table* table;
    SUCCEEDS(nvm_open("emu:size=1M", NULL, &handle));
    FAILS(nvm_table_open(handle, &options, &table), NVM_ERROR_USAGE, "this library's headers");
    options.size = sizeof options;
    SUCCEEDS(nvm_table_open(handle, &options, &table));
    SUCCEEDS(nvm_gather(table, indices, 2, rows, &host, NULL));
    CHECK(rows[0] == 4113 && !rows[1] && rows[2] == 4097 && nvm_table_rows(table) == 130560);
    FAILS(nvm_gather(table, indices, 3, rows, &host, NULL), NVM_ERROR_INDEX, "index -1");
    SUCCEEDS(nvm_table_info(table, &info));
    CHECK(info.path == NVM_PATH_AUTO && strstr(info.reason, "no GPU") && !info.warning_count);
    SUCCEEDS(nvm_table_close(table));

    options.offset = 0;
    SUCCEEDS(nvm_table_open(handle, &options, &table));
    CHECK(nvm_table_rows(table) == 131072);
    SUCCEEDS(nvm_close(handle));
    FAILS(nvm_gather(table, indices, 2, rows, &host, NULL), NVM_ERROR_USAGE, "drive is closed");
    SUCCEEDS(nvm_table_close(table));
    options.size = 0;
    FAILS(nvm_table_open(NULL, &options, &table), NVM_ERROR_USAGE, "sizeof *options");
}

static void commands_of_our_own_reach_the_drive(void) {
    const nvm_command_fields identify = {.opcode = 0x06, .cdw10 = 1}, zeroes = {.opcode = 0x08};
    nvm_command_fields block = {.opcode = 0x02, .cdw10 = 1};
    nvm_command_result answer;
    nvm_handle* handle;
    nvm_u64 page[512];
    SUCCEEDS(nvm_open("emu", NULL, &handle));
    SUCCEEDS(nvm_admin(handle, &identify, page, sizeof page, &answer));
    CHECK(!answer.status && !memcmp(page + 3, "nvm-gpu", 7));
    SUCCEEDS(nvm_command(handle, &block, page, 512, &answer));
    CHECK(!answer.status && page[0] == 513);
    block.cdw11 = 1;
    SUCCEEDS(nvm_command(handle, &block, page, 512, &answer));
    CHECK(answer.status == 0x80 && answer.do_not_retry);
    FAILS(nvm_command(handle, &zeroes, NULL, 0, &answer), NVM_ERROR_INVALID, "reading only");
    FAILS(nvm_admin(handle, &identify, page, 512, &answer), NVM_ERROR_USAGE, "moves 4096 bytes");
    FAILS(nvm_admin(handle, &identify, page, sizeof page, NULL), NVM_ERROR_USAGE, "`result`");
    block.opcode = 0x102;
    FAILS(nvm_command(handle, &block, page, 512, &answer), NVM_ERROR_USAGE, "no opcode");
    SUCCEEDS(nvm_close(handle));
}

int main(void) {
    CHECK(!*nvm_last_error());
    a_file_is_read_and_written_at_any_byte();
    a_stripe_is_one_drive();
    bad_arguments_are_named();
    each_thread_has_its_own_message();
    a_failure_has_its_codes_and_a_lasting_message();
    the_cpu_gathers_and_options_of_another_size_are_refused();
    commands_of_our_own_reach_the_drive();
    puts(nvm_version());
    return 0;
}
