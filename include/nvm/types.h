/* SPDX-License-Identifier: BSD-2-Clause */
/* The results and options of the calls in <nvm/nvm.h>, which includes this. */
#ifndef NVM_TYPES_H
#define NVM_TYPES_H

#include "nvm/array_layout.h"

/*
 * How a call ended. After any but NVM_SUCCESS, nvm_last_error() says why. More may be added. These
 * are not the nvm_code of a kernel's request: NVM_TIMEOUT is not NVM_ERROR_TIMEOUT.
 */
typedef enum nvm_result {
    NVM_SUCCESS = 0,
    NVM_ERROR_USAGE = 1,       /* the request makes no sense on any machine or drive */
    NVM_ERROR_INVALID = 2,     /* it does not fit this drive, file or buffer */
    NVM_ERROR_UNSUPPORTED = 3, /* this machine, drive, GPU or process cannot do it */
    NVM_ERROR_MEMORY = 4,      /* host or GPU memory is too small */
    NVM_ERROR_OS = 5,          /* the operating system refused */
    NVM_ERROR_GPU = 6,         /* CUDA, its compiler or a kernel failed */
    NVM_ERROR_COMMAND = 7,     /* the drive failed a command */
    NVM_ERROR_TIMEOUT = 8,     /* the drive did not answer in time */
    NVM_ERROR_CONTROLLER = 9,  /* it broke the protocol, reported a fatal status, or is gone */
    NVM_ERROR_INTERNAL = 10,   /* a bug in nvm-gpu */
    NVM_ERROR_INDEX = 11       /* an index names no row, or a range is out of bounds */
} nvm_result;

enum nvm_open_flag {
    NVM_OPEN_WRITE = 1 /* without it, no write reaches the drive */
};

/* A field that is zero has its default. */
typedef struct nvm_open_options {
    nvm_u32 flags;      /* of nvm_open_flag */
    nvm_u32 nsid;       /* the namespace: 1 */
    nvm_u64 timeout_ms; /* how long a command may take: 30 s */
} nvm_open_options;

/* How data gets into GPU memory. */
enum nvm_path {
    NVM_PATH_AUTO = 0,   /* the best that works */
    NVM_PATH_DIRECT = 1, /* the drive writes it there */
    NVM_PATH_STAGED = 2  /* it passes through pinned host memory */
};

/* A field that is zero has its default. More or larger requests than these say still work. */
typedef struct nvm_queue_options {
    nvm_u32 path;          /* an nvm_path; one that is named never degrades to another */
    nvm_u32 requests;      /* how many will be in flight at once: 16384 */
    nvm_u64 request_bytes; /* the size of a usual one: 4096 */
} nvm_queue_options;

enum nvm_array_flag {
    NVM_ARRAY_WRITE = 1 /* kernels may write it; it then shares no block with another array */
};

/* A field that is zero has its default, but for the first. */
typedef struct nvm_array_options {
    nvm_u64 cache_bytes; /* the most GPU memory that its lines may take: at least eight lines */
    nvm_u64 offset;      /* its first byte on the drive: a multiple of its items' alignment */
    nvm_u64 bytes;       /* its length: all the rest */
    nvm_u32 line_bytes;  /* a power of two from 512 to 65536, and at least a block: 4096 */
    nvm_u32 flags;       /* of nvm_array_flag */
} nvm_array_options;

/* An NVMe command of the caller's own. The library sets the CID and the PRPs. */
typedef struct nvm_command_fields {
    nvm_u32 opcode;
    nvm_u32 nsid; /* in an I/O command, 0 is the drive's own, and no other is allowed */
    nvm_u32 cdw2, cdw3;
    nvm_u32 cdw10, cdw11, cdw12, cdw13, cdw14, cdw15;
} nvm_command_fields;

/* What the drive answered to that. */
typedef struct nvm_command_result {
    nvm_u32 result; /* dword 0 of the CQE */
    nvm_u32 status; /* with its type: 0 is success, and 0x285 a compare failure */
    nvm_u32 do_not_retry;
} nvm_command_result;

/*
 * The structures below may grow in a minor release. Set `size` to their sizeof, and all fields that
 * you do not use to zero. A program then needs no change when it is rebuilt for that release.
 */

/* What reading a file adds to the page cache. What is there already is used in any case. */
enum nvm_page_cache {
    NVM_PAGE_CACHE_AUTO = 0,  /* all of what fits once that pays; otherwise what is read often */
    NVM_PAGE_CACHE_FILL = 1,  /* all of what fits at its first use; otherwise whatever is read */
    NVM_PAGE_CACHE_BYPASS = 2 /* nothing, where the file system allows that */
};

/* A field that is zero has its default, but for the first. */
typedef struct nvm_drive_options {
    nvm_u64 size;
    nvm_open_options open;
    nvm_u32 path;       /* an nvm_path, for gathers and for queues that name none */
    nvm_u32 page_cache; /* an nvm_page_cache */
    nvm_u64 threads;    /* the most that serve a file's commands: NVM_THREADS, or CPUs - 1 */
    nvm_u64 pin_bytes;  /* the most of a file to pin: NVM_PIN, or none; 1 is too little for any */
    nvm_u64 in_flight;  /* the most commands of one set of queues on a drive: 512 on PCIe */
} nvm_drive_options;

/* A field that is zero has its default, but for the first two. */
typedef struct nvm_table_options {
    nvm_u64 size;
    nvm_u64 row_bytes;
    nvm_u64 offset;      /* the first row's byte on the drive, with any alignment */
    nvm_u64 rows;        /* their number: as many as the drive holds */
    nvm_u64 cache_bytes; /* the GPU memory that may keep rows for later gathers: none */
} nvm_table_options;

enum nvm_gather_flag {
    NVM_GATHER_HOST = 1,     /* the indices and the output are host memory, and the CPU gathers */
    NVM_GATHER_ASYNC = 2,    /* do not wait for the GPU; nvm_table_check returns any failure */
    NVM_GATHER_UNSIGNED = 4, /* the indices are unsigned */
    NVM_GATHER_PADDING = 8   /* padding_index, which need not name a row, gives zeros */
};

/* One part of each row of a stack. The parts of one tensor follow each other in a slot. */
typedef struct nvm_stack_part {
    nvm_u64 tensor; /* 0 for the first part, and then the same as the one before, or one more */
    nvm_u64 bytes;
} nvm_stack_part;

/* A field that is zero has its default, but for the first. */
typedef struct nvm_gather_options {
    nvm_u64 size;
    nvm_u32 flags;         /* of nvm_gather_flag */
    nvm_u32 index_bytes;   /* the size of an index, which is 1, 2, 4 or 8: 8 */
    nvm_u64 out_stride;    /* the bytes from each row's place to the next: a row's */
    nvm_u64 padding_index; /* a negative one is converted to this type */
} nvm_gather_options;

/*
 * A batch of byte ranges. Each list is the address of `count` integers, in the same kind of memory
 * as the data. A field that is zero has its default, but for the first four.
 */
typedef struct nvm_ranges {
    nvm_u64 size;
    nvm_u64 count;
    nvm_u64 offsets;     /* where each starts on the drive */
    nvm_u64 lengths;     /* the bytes in each */
    nvm_u64 places;      /* where each starts in the data: after the one before */
    nvm_u32 flags;       /* of nvm_gather_flag, but for NVM_GATHER_PADDING */
    nvm_u32 index_bytes; /* the size of an integer, which is 1, 2, 4 or 8: 8 */
} nvm_ranges;

/* Bytes of a table's rows, by where a GPU got them. In a large batch, a row counts once. */
typedef struct nvm_stats {
    nvm_u64 size;
    nvm_u64 gpu_cache;  /* through the table's cache */
    nvm_u64 page_cache; /* from the page cache, in place */
    nvm_u64 drive;      /* by NVMe commands */
    nvm_u64 pinned;     /* the bytes of its file that are pinned now; not a running total */
} nvm_stats;

/* How a drive's data reaches a GPU. The texts are cut short if need be, and always terminated. */
typedef struct nvm_info {
    nvm_u64 size;
    nvm_u32 path; /* an nvm_path: NVM_PATH_AUTO until a GPU has used the drive */
    nvm_u32 warning_count;
    char reason[512];    /* why it is that path */
    char warnings[2048]; /* what makes it slower than it could be, one to a line */
} nvm_info;

/* One tensor of a checkpoint. Its pointers are valid until that is closed. */
typedef struct nvm_tensor_info {
    nvm_u64 size;
    const char* dtype;    /* by the name that NumPy and PyTorch share, such as "bfloat16" */
    const nvm_u64* shape; /* where a byte holds several items, the last extent counts bytes */
    nvm_u64 rank;         /* the number of extents */
    const char* file;     /* that has it */
    nvm_u64 offset;       /* the byte of that file at which it starts */
    nvm_u64 length;       /* its bytes */
} nvm_tensor_info;

/* A tensor in your own memory, to be loaded or saved. A load reads only the first three fields. */
typedef struct nvm_tensor {
    const char* name;
    void* data;
    nvm_u64 bytes; /* of the data, which must be just those of the tensor */
    const char* dtype;
    const nvm_u64* shape;
    nvm_u64 rank;
} nvm_tensor;

#endif /* NVM_TYPES_H */
