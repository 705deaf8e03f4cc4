/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The host side of nvm-gpu, for C and C++: open a drive or a file, use it from the CPU, gather
 * rows from it, and let your kernels use it. Those include <nvm/device.cuh>. It needs no CUDA
 * header.
 *
 *     nvm_open("data.bin", NULL, &handle);
 *     nvm_queues_create(handle, NULL, &queues);
 *     nvm_buffer_alloc(queues, bytes, &buffer);
 *     nvm_begin(queues, stream, &drive);
 *     kernel<<<blocks, threads, 0, stream>>>(drive, buffer);
 *     nvm_end(queues);
 *
 * Any thread may make any call, but none on an object that another thread is destroying. In a
 * forked child, every call on an object of the parent's fails.
 */
#ifndef NVM_NVM_H
#define NVM_NVM_H

#include "nvm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An open drive. */
typedef struct nvm_handle nvm_handle;
/* Its queues for the kernels of one CUDA context, and their buffers. */
typedef struct nvm_queues nvm_queues;
/* Rows of one size on a drive. */
typedef struct nvm_table nvm_table;
/* The tensors of a file with a header, or of a model. */
typedef struct nvm_checkpoint nvm_checkpoint;
/* What cudaStream_t and CUstream point to. */
struct CUstream_st;

/* The library's version, as in "0.2.0". */
const char* nvm_version(void);

/*
 * Why this thread's last failed call failed, perhaps with a second line that starts "help: ".
 * It is never null. The pointer stays valid for as long as the thread runs, and the thread's next
 * failure changes the text.
 */
const char* nvm_last_error(void);

/* That failure's NVMe status (0x281 is an unrecovered read error) and errno, or 0 if it has none.
 */
nvm_u32 nvm_last_nvme_status(void);
int nvm_last_errno(void);

/* A result's name, as in "NVM_ERROR_TIMEOUT". */
const char* nvm_result_name(nvm_result result);

/*
 * Opens a PCIe drive ("/dev/libnvm0", "0000:05:00.0"), a file or block device, a drive in memory
 * ("emu", "emu:size=1G"), or the stripe of a manifest ("stripe:FILE"). Several `names` are a
 * stripe: one address space that gives each 128 KiB in turn. Stored data depends on their order.
 *
 * `options` may be null. On failure *handle is null.
 */
nvm_result nvm_open_with(const char* const* names, nvm_u32 count, const nvm_drive_options* options,
                         nvm_handle** handle);

/* nvm_open_with, with only the basic options. */
static inline nvm_result nvm_open_stripe(const char* const* names, nvm_u32 count,
                                         const nvm_open_options* options, nvm_handle** handle) {
    nvm_drive_options all = {sizeof all, {0, 0, 0}, 0, 0, 0, 0, 0};
    if (options) all.open = *options;
    return nvm_open_with(names, count, &all, handle);
}

/* nvm_open_with, for one name and with only the basic options. */
static inline nvm_result nvm_open(const char* name, const nvm_open_options* options,
                                  nvm_handle** handle) {
    return nvm_open_stripe(&name, 1, options, handle);
}

/*
 * Opens up to 25,000 whole files as one drive, each straight after the one before. `starts` gets
 * the offset of each, and a range may span several. `options` and `starts` may be null.
 */
nvm_result nvm_concat(const char* const* paths, nvm_u32 count, const nvm_drive_options* options,
                      nvm_u64* starts, nvm_handle** handle);

/* Makes a file of `bytes` zeros, reserves their space, and opens it for writing. It must be new. */
nvm_result nvm_create(const char* path, nvm_u64 bytes, const nvm_drive_options* options,
                      nvm_handle** handle);

/* Gives a writable file `bytes`. It is refused while a CUDA graph or queues use the drive. */
nvm_result nvm_resize(nvm_handle* handle, nvm_u64 bytes);

/*
 * Waits for its tables' gathers, flushes a writable drive, and frees the handle even if that fails.
 * Null is allowed. Its tables can then only be closed. Queues that were made from it keep the drive
 * open until they are destroyed.
 */
nvm_result nvm_close(nvm_handle* handle);

/* The bytes that it holds, and those in a block: 512 for a file. Both are 0 for null. */
nvm_u64 nvm_size(const nvm_handle* handle);
nvm_u64 nvm_block_size(const nvm_handle* handle);

/* Move all of `bytes` between host memory and byte `offset` of the drive, with any alignment. */
nvm_result nvm_read(nvm_handle* handle, void* data, nvm_u64 bytes, nvm_u64 offset);
nvm_result nvm_write(nvm_handle* handle, const void* data, nvm_u64 bytes, nvm_u64 offset);

/*
 * Waits for asynchronous writes, and moves all to stable storage. It fails as nvm_check does, and
 * for any failed write to the drive that no call has returned.
 */
nvm_result nvm_flush(nvm_handle* handle);

/*
 * Send an admin or an I/O command, and wait for it. `bytes` of host memory must be just what it
 * moves, or the drive may write any memory; that is checked for the common commands. One that would
 * break the library's queues is refused, and so is, on a read-only drive, any that may change data.
 * A status other than success is no failure of the call.
 */
nvm_result nvm_admin(nvm_handle* handle, const nvm_command_fields* command, void* data,
                     nvm_u64 bytes, nvm_command_result* result);
nvm_result nvm_command(nvm_handle* handle, const nvm_command_fields* command, void* data,
                       nvm_u64 bytes, nvm_command_result* result);

/* The path of the queues that were last made on the drive, why it was chosen, and any warnings. */
nvm_result nvm_drive_info(nvm_handle* handle, nvm_info* info);

/*
 * Reads as nvm_read does, into GPU memory of this thread's CUDA context, after the work on
 * `stream`. It has ended when this returns. The context must outlive the drive, here and for
 * nvm_gather.
 */
nvm_result nvm_read_device(nvm_handle* handle, void* data, nvm_u64 bytes, nvm_u64 offset,
                           struct CUstream_st* stream);

/* The same for a write. */
nvm_result nvm_write_device(nvm_handle* handle, const void* data, nvm_u64 bytes, nvm_u64 offset,
                            struct CUstream_st* stream);

/*
 * Move a batch of ranges between the drive and the `bytes` at `data`, by a kernel on `stream`, and
 * wait for it. If any is out of bounds, none is moved. Where two writes overlap, each byte comes
 * from one of them. With NVM_GATHER_ASYNC they may be captured in a CUDA graph.
 */
nvm_result nvm_read_ranges(nvm_handle* handle, const nvm_ranges* ranges, void* data, nvm_u64 bytes,
                           struct CUstream_st* stream);
nvm_result nvm_write_ranges(nvm_handle* handle, const nvm_ranges* ranges, const void* data,
                            nvm_u64 bytes, struct CUstream_st* stream);

/* As nvm_table_check, for the failure of an asynchronous batch of ranges. */
nvm_result nvm_check(nvm_handle* handle);

/* Opens rows on a drive. Several tables can share one. On failure *table is null. */
nvm_result nvm_table_open(nvm_handle* handle, const nvm_table_options* options, nvm_table** table);

/*
 * Opens a table whose `rows` rows are each several tensors, for nvm_acquire. `offsets` has where
 * each of the `part_count` parts of row 0 starts on the drive, then those of row 1, and so on.
 */
nvm_result nvm_table_stack(nvm_handle* handle, const nvm_stack_part* parts, nvm_u64 part_count,
                           const nvm_u64* offsets, nvm_u64 rows, nvm_u64 cache_bytes,
                           nvm_table** table);

/* Waits for its gathers, returns their first failure, and frees it either way. Null is allowed. */
nvm_result nvm_table_close(nvm_table* table);

/* Its number of rows, or 0 for null. */
nvm_u64 nvm_table_rows(const nvm_table* table);

/*
 * Copies the rows that `count` indices name to `out`, by a kernel on `stream`, and waits for it.
 * Both are GPU memory of this thread's CUDA context. `options` may be null, for indices of int64_t.
 * With NVM_GATHER_ASYNC it may be captured in a CUDA graph, which then keeps the drive open.
 */
nvm_result nvm_gather(nvm_table* table, const void* indices, nvm_u64 count, void* out,
                      const nvm_gather_options* options, struct CUstream_st* stream);

/*
 * Brings the rows that the indices name into the table's cache, and writes the number of each one's
 * slot to `slots`. Memory, options and graphs are as for nvm_gather. The slots keep those rows for
 * the work that is put on `stream` before the table's next acquire, and the stream must live until
 * then. An acquire on another stream waits for that work. More distinct rows than slots are an
 * error.
 */
nvm_result nvm_acquire(nvm_table* table, const void* indices, nvm_u64 count, nvm_u64* slots,
                       const nvm_gather_options* options, struct CUstream_st* stream);

/*
 * Starts to bring rows into the cache, beside the later work on `stream`. It leaves the rows of the
 * last acquire alone. The next acquire waits for it, and the indices must last until that has
 * ended.
 */
nvm_result nvm_prefetch(nvm_table* table, const void* indices, nvm_u64 count,
                        const nvm_gather_options* options, struct CUstream_st* stream);

/*
 * Gives the number of slots, and the address of slot 0's `tensor`, which those of the others follow
 * with no gap. The rows of a table that is no stack are tensor 0. The slots are in this thread's
 * CUDA context, or with NVM_GATHER_HOST in host memory, until the table is closed.
 */
nvm_result nvm_table_slots(nvm_table* table, nvm_u64 tensor, nvm_u32 flags, const void** data,
                           nvm_u64* count);

/*
 * Writes `rows` where the indices say, as nvm_gather reads them. Later gathers see them with no
 * flush. Of a repeated index the last counts, the padding index is skipped, and if any other names
 * no row, nothing is written.
 */
nvm_result nvm_scatter(nvm_table* table, const void* indices, nvm_u64 count, const void* rows,
                       const nvm_gather_options* options, struct CUstream_st* stream);

/* Waits for asynchronous scatters, moves all to stable storage, and returns the table's failure. */
nvm_result nvm_table_flush(nvm_table* table);

/*
 * Waits for the asynchronous calls on its drive, and returns this table's first failure. If any
 * is in a CUDA graph, it waits for the replays so far, and readies the graph for more.
 */
nvm_result nvm_table_check(nvm_table* table);

/* Where its rows have come from, in the gathers that have ended. */
nvm_result nvm_table_stats(nvm_table* table, nvm_stats* stats);

/*
 * Reads it into the page cache now, if it is in a file. It also pins it, as far as `pin_bytes`
 * allows, for this thread's CUDA context if `pins` is not zero, or else for one that has gathered
 * from it.
 */
nvm_result nvm_table_warm(nvm_table* table, int pins);

/* What its cache has done so far, on all GPUs together. It counts rows, not lines. */
nvm_result nvm_table_count(nvm_table* table, struct nvm_array_counts* counts);

/* The path of its gathers on a GPU, why it was chosen, and any warnings. */
nvm_result nvm_table_info(nvm_table* table, nvm_info* info);

/*
 * Makes queues in this thread's CUDA context, or without one on GPU 0. Several contexts may each
 * have queues of one drive; every such context must outlive all of them. It proves their path with
 * one read. `options` may be null. On failure *queues is null.
 */
nvm_result nvm_queues_create(nvm_handle* handle, const nvm_queue_options* options,
                             nvm_queues** queues);

/*
 * Ends a launch that has begun, closes the queues' arrays, and frees them and their buffers. Null
 * is allowed.
 */
nvm_result nvm_queues_destroy(nvm_queues* queues);

/* The path in use: NVM_PATH_DIRECT or NVM_PATH_STAGED. */
nvm_result nvm_queues_path(nvm_queues* queues, enum nvm_path* path);

/* The same, with why it was chosen, and any warnings. */
nvm_result nvm_queues_info(nvm_queues* queues, nvm_info* info);

/*
 * Allocates zeroed GPU memory that requests on these queues may name. A kernel takes *buffer as an
 * nvm::Buffer, and buffer->data is an ordinary device pointer.
 */
nvm_result nvm_buffer_alloc(nvm_queues* queues, nvm_u64 bytes, struct nvm_buffer* buffer);

/* Frees it and zeroes *buffer. Between nvm_begin and nvm_end this is refused. */
nvm_result nvm_buffer_free(nvm_queues* queues, struct nvm_buffer* buffer);

/*
 * Makes an array for the kernels of these queues, which include <nvm/array.cuh> and take *array as
 * an nvm::Array<T>. Its cache lasts from one launch to the next. Making, flushing and closing an
 * array are refused between nvm_begin and nvm_end.
 */
nvm_result nvm_array_create(nvm_queues* queues, const nvm_array_options* options,
                            struct nvm_array* array);

/* Moves all that kernels have written to stable storage. Lines that fail stay dirty. */
nvm_result nvm_array_flush(nvm_queues* queues, const struct nvm_array* array);

/* Flushes it, frees it even if that fails, and zeroes *array. The error says how much was lost. */
nvm_result nvm_array_close(nvm_queues* queues, struct nvm_array* array);

/* What its cache has done so far. */
nvm_result nvm_array_count(nvm_queues* queues, const struct nvm_array* array,
                           struct nvm_array_counts* counts);

/*
 * Lets any number of kernels on `stream` use the drive, until nvm_end. They take *drive as an
 * nvm::Drive. A null stream is the legacy default stream. It fails if the file under one of the
 * queues' arrays has changed.
 */
nvm_result nvm_begin(nvm_queues* queues, struct CUstream_st* stream, struct nvm_drive* drive);

/*
 * The same for a launch whose nvm_end does not wait, and which may so be captured in a CUDA graph.
 * The queues' buffers and arrays stay allocated for its kernels.
 */
nvm_result nvm_begin_async(nvm_queues* queues, struct CUstream_st* stream, struct nvm_drive* drive);

/*
 * Waits for such launches, and returns their first failure. If any is in a CUDA graph, it waits for
 * the replays so far, and readies the graph for more.
 */
nvm_result nvm_queues_check(nvm_queues* queues);

/*
 * Waits for that stream. It fails if any request did, whatever the kernels made of that. Either
 * way the drive then touches no buffer, and the queues serve the next nvm_begin.
 */
nvm_result nvm_end(nvm_queues* queues);

/*
 * Opens a safetensors, .npy, .npz or .fbin file, or a model's folder or index. `variant` chooses
 * among a folder's files, as "fp16" in model.fp16.safetensors. It and `options` may be null.
 */
nvm_result nvm_checkpoint_open(const char* path, const char* variant,
                               const nvm_drive_options* options, nvm_checkpoint** checkpoint);

/* Closes it as nvm_close does. Close its tables first. Null is allowed. */
nvm_result nvm_checkpoint_close(nvm_checkpoint* checkpoint);

/* The name of its tensor `number`, or null past the last. That of an .npy file's array is "". */
const char* nvm_checkpoint_name(const nvm_checkpoint* checkpoint, nvm_u64 number);

/* The value that its metadata has for `key`, or null. */
const char* nvm_checkpoint_metadata(const nvm_checkpoint* checkpoint, const char* key);

/* Describes the tensor `name`. Set info->size first. */
nvm_result nvm_checkpoint_info(const nvm_checkpoint* checkpoint, const char* name,
                               nvm_tensor_info* info);

/* Opens the rows of the tensor `name` as a table, with a cache unless `cache_bytes` is 0. */
nvm_result nvm_checkpoint_table(const nvm_checkpoint* checkpoint, const char* name,
                                nvm_u64 cache_bytes, nvm_table** table);

/*
 * Fills `count` tensors, after the work that is on `stream`, and waits for them. They are in GPU
 * memory of this thread's CUDA context, or with NVM_GATHER_HOST in host memory.
 */
nvm_result nvm_checkpoint_load(const nvm_checkpoint* checkpoint, const nvm_tensor* tensors,
                               nvm_u64 count, nvm_u32 flags, struct CUstream_st* stream);

/*
 * Saves such tensors as a safetensors file, on stable storage. After any failure or crash, a file
 * that had the name is whole. `metadata` is null, or keys and values in turn and then a null.
 */
nvm_result nvm_checkpoint_save(const char* path, const nvm_tensor* tensors, nvm_u64 count,
                               const char* const* metadata, nvm_u32 flags,
                               struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif /* NVM_NVM_H */
