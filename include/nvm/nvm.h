/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The host side of nvm-gpu, for C and C++: open a drive or a file, use it from the CPU, and lend
 * it to kernels, which include <nvm/device.cuh>. It needs no CUDA header.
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
/* What cudaStream_t and CUstream point to. */
struct CUstream_st;

/* The library's version, as in "0.1.0". */
const char* nvm_version(void);

/*
 * Why this thread's last failed call failed, perhaps with a second line that starts "help: ".
 * It is never null, and lasts until the thread's next failure.
 */
const char* nvm_last_error(void);

/*
 * Opens a PCIe drive ("/dev/libnvm0", "0000:05:00.0"), a file or block device, or a drive in
 * memory ("emu", "emu:size=1G"), or the stripe of a manifest ("stripe:FILE"). `options` may be
 * null. On failure *handle is null.
 */
nvm_result nvm_open(const char* name, const nvm_open_options* options, nvm_handle** handle);

/*
 * The same for a stripe: one address space that gives each of `count` drives 128 KiB in turn.
 * Stored data depends on their order. A single name opens that drive as it is.
 */
nvm_result nvm_open_stripe(const char* const* names, nvm_u32 count, const nvm_open_options* options,
                           nvm_handle** handle);

/*
 * Flushes a writable drive, and frees the handle even if that fails. Null is allowed. Queues that
 * were made from it keep the drive open until they are destroyed.
 */
nvm_result nvm_close(nvm_handle* handle);

/* The bytes that it holds, and those in a block: 512 for a file. Both are 0 for null. */
nvm_u64 nvm_size(const nvm_handle* handle);
nvm_u64 nvm_block_size(const nvm_handle* handle);

/* Move all of `bytes` between host memory and byte `offset` of the drive, with any alignment. */
nvm_result nvm_read(nvm_handle* handle, void* data, nvm_u64 bytes, nvm_u64 offset);
nvm_result nvm_write(nvm_handle* handle, const void* data, nvm_u64 bytes, nvm_u64 offset);

/* Moves the writes that have ended to stable storage. */
nvm_result nvm_flush(nvm_handle* handle);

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

/*
 * Allocates zeroed GPU memory that requests on these queues may name. A kernel takes *buffer as an
 * nvm::Buffer, and buffer->data is an ordinary device pointer.
 */
nvm_result nvm_buffer_alloc(nvm_queues* queues, nvm_u64 bytes, struct nvm_buffer* buffer);

/* Frees it and zeroes *buffer. Between nvm_begin and nvm_end this is refused. */
nvm_result nvm_buffer_free(nvm_queues* queues, struct nvm_buffer* buffer);

/*
 * Makes an array for the kernels of these queues, which include <nvm/array.cuh> and take *array as
 * an nvm::Array<T>. Its cache lasts from one launch to the next. This and the next two calls are
 * refused between nvm_begin and nvm_end.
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
 * Lends the drive to any number of kernels on `stream`, until nvm_end. They take *drive as an
 * nvm::Drive. A null stream is the legacy default stream. It fails if the file under one of the
 * queues' arrays has changed.
 */
nvm_result nvm_begin(nvm_queues* queues, struct CUstream_st* stream, struct nvm_drive* drive);

/*
 * Waits for that stream. It fails if any request did, whatever the kernels made of that. Either
 * way the drive then touches no buffer, and the queues serve the next nvm_begin.
 */
nvm_result nvm_end(nvm_queues* queues);

#ifdef __cplusplus
}
#endif

#endif /* NVM_NVM_H */
