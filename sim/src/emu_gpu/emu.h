/* SPDX-License-Identifier: BSD-2-Clause */
/* What the host shares with the kernel that serves emu-gpu's I/O queues. */
#ifndef NVM_EMU_H
#define NVM_EMU_H

#include "nvm/layout.h"

/* A bus address is a window number above an offset. */
enum {
    NVM_EMU_WINDOW_SHIFT = 44,
    NVM_EMU_WINDOWS = 1024,
};

/* One mapping. When it is scattered, its last page is bus page 1, the one before it 3, and so on.
 */
struct nvm_emu_window {
    nvm_u64 address;
    nvm_u64 bytes; /* 0 if nothing is mapped */
    nvm_u32 page_shift;
    nvm_u32 scattered;
};

/* A command that has been fetched. */
struct nvm_emu_command {
    nvm_u64 prp1;
    nvm_u64 prp2;
    nvm_u64 block;
    nvm_u64 due;
    nvm_u32 header; /* opcode and id */
    nvm_u32 nsid;
    nvm_u32 blocks;
    nvm_u32 marks;
};

enum nvm_emu_mark {
    NVM_EMU_OUT_OF_TURN = 1, /* it is not due in the order of arrival */
    NVM_EMU_LOSE = 2,        /* it moves no data */
};

/* The fault keys. What is not asked for is all ones, which is no block and no command's number. */
struct nvm_emu_faults {
    nvm_u64 error_block;
    nvm_u64 corrupt_block;
    nvm_u64 drop;
    nvm_u64 late;
    nvm_u64 lateness_ns;
    nvm_u64 stray;
    nvm_u64 fatal;
    nvm_u64 vanish;
    nvm_u64 lose;
    nvm_u32 lazy_data;
    nvm_u32 any;
};

/* A queue pair. The kernel saves its positions here when it leaves. */
struct nvm_emu_queue {
    nvm_u64 sq;
    nvm_u64 cq;
    nvm_u64 held; /* a ring of sq_entries commands that are not yet due */
    nvm_u32 id;
    nvm_u32 sq_entries;
    nvm_u32 cq_entries;
    nvm_u32 sq_head;
    nvm_u32 cq_tail;
    nvm_u32 phase;
    nvm_u32 held_first;
    nvm_u32 held_count;
};

enum nvm_emu_order {
    NVM_EMU_STAND_BY = 0,
    NVM_EMU_SERVE = 1,
    NVM_EMU_LEAVE = 2,
};

/* In host memory. */
struct nvm_emu_control {
    nvm_u32 all_running; /* every queue has its warp */
    nvm_u32 fatal;
    nvm_u32 gone;
};

/* In GPU memory. Every warp polls `order`, and polls of one word in host memory take turns. */
struct nvm_emu_counters {
    nvm_u32 order;
    nvm_u32 lazy_lock;
    nvm_u64 warps;     /* that have started */
    nvm_u64 next_slot; /* for the iops cap, in 1/256 ns since `epoch` */
    nvm_u64 epoch;
    nvm_u64 stored;  /* blocks in the table */
    nvm_u64 pooled;  /* blocks in the pool */
    nvm_u64 fetched; /* commands, if there are faults */
};

struct nvm_emu {
    nvm_u64 queues;
    nvm_u64 windows;
    nvm_u64 doorbells;
    nvm_u64 control;
    nvm_u64 counters;
    nvm_u64 table; /* written blocks; 0 on a read-only drive */
    nvm_u64 pool;
    nvm_u64 withheld; /* 32 reads whose data lazy-data holds back, where they have blocks */
    struct nvm_emu_faults faults;
    nvm_u64 blocks;
    nvm_u64 latency_ns;
    nvm_u64 tail_ns;
    nvm_u64 tail_threshold; /* of a 64-bit random number */
    nvm_u64 jitter_ns;
    nvm_u64 interval;      /* between commands, in 1/256 ns */
    nvm_u64 pattern_first; /* this, the next and pattern_unit_shift: its place in a stripe */
    nvm_u64 pattern_gap;
    nvm_u32 pattern_unit_shift;
    nvm_u32 padding;
    nvm_u64 seed;
    nvm_u64 max_bytes;
    nvm_u32 queue_count;
    nvm_u32 block_shift;
    nvm_u32 doorbell_stride;
    nvm_u32 table_mask;
    nvm_u32 pool_blocks;
    nvm_u32 host_memory; /* some queue or data is outside the GPU */
    nvm_u32 heads_only;  /* a read moves 16 bytes */
    nvm_u32 holds;       /* commands are not completed as they come */
};

#endif /* NVM_EMU_H */
