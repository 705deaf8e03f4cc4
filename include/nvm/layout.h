/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * What the host library and the device code share. The library fills these structures in; a
 * kernel takes them as parameters and passes them to the calls in <nvm/device.cuh>.
 *
 * Only nvm_code and the fields marked "public" are interface. Addresses are in the GPU's
 * address space unless they are called bus addresses.
 */
#ifndef NVM_LAYOUT_H
#define NVM_LAYOUT_H

/* NVRTC has no <stdint.h>. */
typedef unsigned int nvm_u32;
typedef unsigned long long nvm_u64;

/* How a request ended. */
enum nvm_code {
    NVM_OK = 0,
    /* The drive failed a command of this request; the NVMe status says why. */
    NVM_DRIVE_ERROR = 1,

    /* Refused before submission. The drive carries on. */
    NVM_BAD_RANGE = 2,      /* no blocks, or past the drive's end; an own command to a stripe */
    NVM_BAD_BOUNDS = 3,     /* the transfer does not fit the buffer */
    NVM_BAD_ALIGNMENT = 4,  /* the buffer offset is not a multiple of 16 */
    NVM_BAD_BUFFER = 5,     /* the buffer is another drive's, or the kernel has other headers */
    NVM_BAD_COMPLETION = 6, /* the completion is not in global memory */
    NVM_READ_ONLY = 7,      /* a write to a drive opened for reading */
    NVM_WRONG_PATH = 8,     /* compiled with NVM_DIRECT_ONLY, and the drive needs more */

    /* These stop the drive: every waiting and later request ends with the same code. */
    NVM_TIMEOUT = 9,     /* a command outlived its deadline */
    NVM_STALLED = 10,    /* a full queue completed nothing for a whole timeout */
    NVM_STRAY = 11,      /* the drive completed a command that was not in flight */
    NVM_ABORTED = 12,    /* the host asked the kernel to stop */
    NVM_INTERNAL = 13,   /* the CPU simulator saw a doorbell value out of order */
    NVM_NO_QUEUE = 14,   /* a BlockQueue found all queues taken for a whole timeout */
    NVM_QUEUE_BUSY = 15, /* a BlockQueue's queue had other commands, or ended with some in flight */
};

enum {
    NVM_PAGE_BYTES = 4096,   /* the controller's memory page */
    NVM_ALIGNMENT = 16,      /* of a buffer offset */
    NVM_ZONE_SHIFT = 21,     /* a file is pinned in zones of 2 MiB */
    NVM_FLUSH_TIMEOUTS = 30, /* a flush may take this many timeouts */
    NVM_OWN_COMMAND = 256,   /* marks the opcode of a command from nvm::submit_command */
    NVM_MOST_MEMBERS = 32,   /* of a stripe */
    NVM_BLOCK_SLOTS = 1024,  /* a BlockQueue has fewer commands in flight than this */
};

/*
 * The layout number. It is raised whenever the structures of these headers, or the way in which
 * kernels use them, change. A kernel with another number finds that no buffer is its drive's.
 */
enum { NVM_LAYOUT = 2, NVM_LAYOUT_SHIFT = 24 };

enum nvm_drive_flag {
    NVM_FLAG_WRITABLE = 1,
    NVM_FLAG_STAGED = 2,         /* data passes through the bounce pool */
    NVM_FLAG_ORDERING_READ = 4,  /* the GPU does not order peer writes */
    NVM_FLAG_POISON = 8,         /* spoil bounce space before a read, so stale data cannot pass */
    NVM_FLAG_STRIPED = 16,       /* its blocks are spread over several drives, its members */
    NVM_FLAG_IN_PLACE = 32,      /* a file may be pinned in the page cache */
    NVM_FLAG_BOUNDARY = 64,      /* a command that crosses the end of a unit is slow */
    NVM_FLAG_MAPPED = 128,       /* it is a file, whose blocks are in extents of a drive */
    NVM_FLAG_ROOM_FOR_ALL = 256, /* inside an nvm_array: all of its lines fit its cache */
};

/* The handshake in which the host's timeout monitor confirms that a command has timed out. */
enum nvm_timeout_ack {
    NVM_TIMEOUT_ACK_NONE = 0,
    NVM_TIMEOUT_ACK_REQUESTED = 1,
    NVM_TIMEOUT_ACK_CONFIRMED = 2,
};

/* GPU memory that requests may name. */
struct nvm_buffer {
    nvm_u64 data;  /* public: the first byte, aligned to 64 KiB */
    nvm_u64 bytes; /* public: the length */
    /*
     * For each member in turn, one bus address for each 2^page_shift bytes. The staged path has no
     * such table, and keeps the buffer's serial number here.
     */
    nvm_u64 pages;
    nvm_u32 page_shift;
    nvm_u32 owner; /* the drive whose bus addresses those are */
};

/* Where a request's result is left. */
struct nvm_completion {
    nvm_u64 state;    /* bit 63: in use; bits 32 to 62: status; bits 0 to 31: commands pending */
    nvm_u64 finished; /* when its last command was reaped */
};

/* What the reaper must know about a command in flight; one for each CID. */
struct nvm_record {
    nvm_u64 completion; /* 0 while the CID is free */
    nvm_u64 lba;
    nvm_u64 data;
    nvm_u32 bytes;
    nvm_u32 opcode;
};

/* The counters of one queue pair. Each contended word has a 128-byte line to itself. */
struct nvm_queue_state {
    nvm_u32 tickets; /* commands that have reserved an SQ slot */
    nvm_u32 padding0[31];
    nvm_u64 doorbell_shadow; /* the last doorbell positions: CQ head << 32 | SQ tail */
    nvm_u32 sq_rung;         /* CPU simulator: the last doorbell values */
    nvm_u32 cq_rung;
    nvm_u32 padding1[28];
    nvm_u64 reaper;     /* completions consumed, times two, plus one while locked */
    nvm_u32 block_lock; /* counts each time that a block takes or returns it: odd while taken */
    nvm_u32 padding2[29];
    nvm_u32 stopped; /* the nvm_code that stopped the drive, or 0 */
    nvm_u32 padding3[31];
};

/* The first failure of a launch, and how many there were. */
struct nvm_failure {
    nvm_u64 count;
    nvm_u64 lba;
    nvm_u32 status; /* bits 0 to 7: nvm_code; bits 8 to 22: NVMe status */
    nvm_u32 queue;
    nvm_u32 cid;
    nvm_u32 opcode;
};

/* How kernels read bytes with no buffer of their own. */
struct nvm_byte_access {
    nvm_u64 bytes; /* of the drive, whose last block may be only partly among them */
    nvm_u64 file;  /* with NVM_FLAG_IN_PLACE, the address of byte 0 in the page cache, */
    nvm_u64 zones; /* and a byte for each zone, not zero if it is pinned there */
    nvm_u64 locks; /* a 32-bit word for each slot, not zero while it is in use */
    struct nvm_buffer slots;
    nvm_u32 slot_bytes;
    nvm_u32 slot_mask; /* their number, a power of two, minus one */
};

/* Blocks of a file that follow each other on its drive. They end where the next extent starts. */
struct nvm_extent {
    nvm_u64 first;
    nvm_u64 lba; /* of the first; or all ones for zeros, and one less for blocks that are gone */
};

/* With NVM_FLAG_MAPPED, where the blocks are. */
struct nvm_extent_table {
    nvm_u64 extents; /* from block 0 on, and then one that starts past every block */
    nvm_u64 index; /* for each 2^index_shift blocks, the 32-bit number of the first one's extent */
    nvm_u64 index_shift;
};

/* What is at an nvm_drive's `failure`. */
struct nvm_drive_state {
    struct nvm_failure failure;
    /* A range that covers the bytes that were not pinned when a kernel wanted them. */
    nvm_u64 not_unpinned_start; /* inverted, so that zeros are no range and both only grow */
    nvm_u64 unpinned_end;
    struct nvm_byte_access access;
    struct nvm_extent_table table;
};

/* The member drive that one queue of a stripe belongs to. */
struct nvm_queue_route {
    nvm_u64 doorbells[2]; /* submission, then completion */
    nvm_u64 member;
    nvm_u64 nsid;
};

/*
 * A namespace or a stripe, and its queue pairs. Queue q's part of each array is its q-th stride,
 * and the queue belongs to member q % members.
 */
struct nvm_drive {
    nvm_u64 blocks; /* public: the capacity */
    nvm_u64 timeout_ns;
    nvm_u64 states;    /* nvm_queue_state[queues], then each member's ordering queue's */
    nvm_u64 free_cids; /* per queue, sq_entries words of (ticket << 32 | CID) */
    nvm_u64 marks;     /* per queue, mark_bits bits */
    nvm_u64 records;   /* per queue, nvm_record[cids] */
    nvm_u64 sq;
    nvm_u64 cq;
    nvm_u64 doorbells;       /* queue 0's submission doorbell */
    nvm_u64 completion_pool; /* nvm_completion[pool_mask + 1], for blocking calls */
    nvm_u64 failure;         /* an nvm_drive_state */
    nvm_u64 timeout_ack;     /* an nvm_timeout_ack in host memory, or 0 if no CPU thread serves */
    nvm_u64 routes; /* of a stripe: an nvm_queue_route per queue, replacing doorbells and nsid */
    nvm_u64 reciprocal;       /* of a stripe: 2^64 / members, rounded up */
    struct nvm_buffer lists;  /* per CID, list_bytes of PRP list */
    struct nvm_buffer bounce; /* per CID, the largest command's data */
    nvm_u32 block_shift;      /* public: a block is 2^block_shift bytes */
    nvm_u32 command_shift;    /* a command moves at most 2^command_shift blocks */
    nvm_u32 nsid;
    nvm_u32 flags;
    nvm_u32 owner; /* NVM_LAYOUT << NVM_LAYOUT_SHIFT | the owner of its buffers */
    nvm_u32 queues;
    nvm_u32 cids;       /* commands in flight on a queue: fewer than either ring's entries */
    nvm_u32 sq_entries; /* a power of two, as are cq_entries and cq_batch */
    nvm_u32 cq_entries;
    nvm_u32 cq_batch; /* completions to a doorbell: at most cq_entries - cids */
    nvm_u32 sq_stride;
    nvm_u32 cq_stride;
    nvm_u32 doorbell_stride;
    nvm_u32 list_bytes;
    nvm_u32 pool_mask;
    nvm_u32 mark_bits;     /* a power of two: at least twice sq_entries */
    nvm_u32 members;       /* 1 unless it is a stripe */
    nvm_u32 member_queues; /* queues / members */
    nvm_u32 unit_shift;    /* a stripe's unit, or the I/O boundary, is 2^unit_shift blocks */
    nvm_u32 array_serial;  /* inside an nvm_array: its serial number, which is never reused */
};

#endif /* NVM_LAYOUT_H */
