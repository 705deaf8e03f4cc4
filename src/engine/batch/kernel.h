/* SPDX-License-Identifier: BSD-2-Clause */
/* The parameters of the kernels that move rows and ranges to and from a caller's memory. */
#ifndef NVM_GATHER_H
#define NVM_GATHER_H

#include "nvm/array_layout.h"
#include "nvm/detail/list.h"

enum {
    NVM_SORT_SEGMENT = 1024,  /* the buckets that one warp adds up */
    NVM_RANGE_SEGMENT = 256,  /* the ranges that one warp adds up */
    NVM_ROW_FREQUENCIES = 56, /* the counters in a set of a table's cache */
    NVM_WINDOW_SHIFT = 16,    /* a write locks an aligned window of 2^this bytes */
    NVM_WINDOW_LOCKS = 16384  /* which share this many locks */
};

/* What went wrong in one gather. It is in host memory, which only a failure touches. */
struct nvm_gather_fault {
    nvm_u64
        bad_indices; /* not zero if any index or range was refused; the next four describe one */
    nvm_u64 position;
    nvm_u64 index; /* or a range's offset */
    nvm_u64 length;
    nvm_u64 place;
    nvm_u64 failed_commands; /* not zero if any failed; the next three may describe one */
    nvm_u64 is_write;
    nvm_u64 lba;
    nvm_u64 nvme_status;   /* or 0, if it was not the drive that failed it */
    nvm_u64 failed_lists;  /* not zero if any failed; the host knows why */
    nvm_u64 distinct_rows; /* not zero if an acquire had more of them than the next */
    nvm_u64 slots;
    nvm_u64 overlaps; /* not zero if another acquire of its table was running */
};

/* The bytes of one table's rows that came from the page cache, and that took a command or a call.
 */
struct nvm_gather_counts {
    nvm_u64 page_cache;
    nvm_u64 drive;
};

/* Integers in a caller's memory. An address of 0 stands for zeros. */
struct nvm_integers {
    nvm_u64 address;
    nvm_u64 stride;
    nvm_u32 bytes;
    nvm_u32 is_signed;
};

/* Rows that follow each other on the drive. */
struct nvm_shard {
    nvm_u64 first_row;
    nvm_u64 offset;
};

/* A range that has been checked. Its sums leave out the earlier segments'. */
struct nvm_range {
    nvm_u64 offset;
    nvm_u64 bytes;
    nvm_u64 place;
    nvm_u64 first_piece;
};

/* The sums of a segment of ranges, and then of all before it. One more has the totals. */
struct nvm_range_sums {
    nvm_u64 place; /* 0 if the caller has given places */
    nvm_u64 pieces;
    nvm_u64 bytes;
    nvm_u64 refusals;
};

/* Which rows or ranges go where. */
struct nvm_gather_batch {
    nvm_u64 offset; /* of the lowest row on the drive */
    nvm_u64 row_bytes;
    nvm_u64 rows;
    nvm_u64 shards; /* or 0, if all rows follow each other */
    /* 32 bits for each 2^shard_index_shift rows, and one more: the shard of the first of them. */
    nvm_u64 shard_index;
    nvm_u64 shard_index_shift;
    struct nvm_integers indices; /* or the ranges' offsets */
    nvm_u64 count;
    nvm_u64 first_position; /* of these indices among the caller's, for errors */
    nvm_u64 has_padding;
    nvm_u64 padding; /* the index that names no row */
    nvm_u64 memory;  /* the caller's */
    nvm_u64 stride;
    nvm_u64 ranges; /* an nvm_range for each, or 0 for rows */
    nvm_u64 range_sums;
    nvm_u64 file;  /* the address of the drive's byte 0 in the page cache, or 0 */
    nvm_u64 zones; /* a byte for each zone, not zero if it is there; 0 stands for all */
    /*
     * After a sort, the 32-bit positions of the distinct rows, and where two counts of them are.
     * Those before `*split` are read in place, and the others before `*end` by list or command.
     */
    nvm_u64 order;
    nvm_u64 split;
    nvm_u64 end;
    /*
     * 32 bits for each position in that order: the rows of its run. One more, after the batch's
     * last position, counts the rows that follow a run's first. It is 0 if the sort finds no runs.
     */
    nvm_u64 run_rows;
    nvm_u64 served; /* a byte for each position, not zero if a cache has given its row; or 0 */
    nvm_u64 failure_flag; /* for a cache, 32 bits in GPU memory that a failed read sets; or 0 */
    nvm_u64 fault;
    nvm_u64 counts; /* or 0 */
};

/* How pinned rows are cut into chunks of 16 bytes, each for one thread. */
struct nvm_row_chunks {
    nvm_u64 alignment; /* a row's first chunk starts at a multiple of this */
    nvm_u64 per_row;   /* the most that a row has from there */
};

struct nvm_gather_in_place_params {
    struct nvm_gather_batch batch;
    struct nvm_row_chunks chunks;
    nvm_u64 threads;
};

/* How rows or ranges are cut into pieces, each for one command or one entry of a list. */
struct nvm_pieces {
    nvm_u64 bytes;     /* the most in one */
    nvm_u64 alignment; /* that counts from the multiple of this before a row's or a range's start */
    nvm_u64 per_row;   /* the most that a row has */
};

/* How far a launch has come. Its last warp sets both to zero again. */
struct nvm_gather_progress {
    nvm_u64 pieces; /* that warps have taken */
    nvm_u64 warps;  /* that have found none left */
};

struct nvm_gather_params {
    struct nvm_gather_batch batch;
    struct nvm_drive drive;
    struct nvm_buffer slots;  /* one for each piece in progress */
    struct nvm_pieces pieces; /* each has whole blocks, and a slot is as large */
    nvm_u64 first_piece;      /* the launch's share of them: each index has that many */
    nvm_u64 end_piece;
    nvm_u64 warps;
    nvm_u64 warp_pieces; /* that a warp takes at a time: at most 32 */
    nvm_u64 progress;    /* or 0, if one turn of each warp covers them all */
    nvm_u64 locks;       /* for writes, NVM_WINDOW_LOCKS words of 32 bits */
};

/* Where an entry of a list is in the caller's memory. */
struct nvm_list_place {
    nvm_u64 base;  /* the address that position 0 of the list's data stands for */
    nvm_u32 begin; /* the entry's positions in that data */
    nvm_u32 end;
};

/* Where a warp has come to with its list. It carries over from one launch to the next. */
struct nvm_list_cursor {
    nvm_u64 next_piece; /* of those that it has taken, and has yet to list */
    nvm_u64 end_piece;
    nvm_u32 lists_pinned; /* whether it lists those even if they are pinned */
    nvm_u32 entries;      /* in its list, while that is posted */
    nvm_u32 used;         /* of the list's data */
    nvm_u32 bytes;        /* that, without the padding */
    nvm_u32 is_stuck;     /* whether the list was STUCK when it last looked */
    nvm_u32 reserved;
};

struct nvm_list_warp {
    struct nvm_list_cursor cursor;
    struct nvm_list_place places[NVM_LIST_ENTRIES];
};

/* The GPU's own state of a ring. An nvm_list_warp for each list follows. */
struct nvm_ring_state {
    /* The last warp of a batch sets these three to zero again. */
    nvm_u64 shares;      /* that warps have taken, of the pieces that are not pinned */
    nvm_u64 pinned_rows; /* that they have taken, where a batch is divided */
    nvm_u32 ended_warps;
    nvm_u32 reserved;
    nvm_u32 tickets;
    nvm_u32 batches; /* that have ended */
};

struct nvm_lists_params {
    struct nvm_gather_batch batch;
    struct nvm_pieces pieces;
    struct nvm_row_chunks chunks;
    nvm_u64 ring;         /* an nvm_list_ring, in host memory */
    nvm_u64 state;        /* an nvm_ring_state */
    nvm_u32 list_warps;   /* the first warps, which have a list each */
    nvm_u32 pinned_warps; /* further warps, which read pinned rows; 0 unless the batch is divided */
    nvm_u32 pinned_rows;  /* that one of those takes at a time */
    nvm_u32 least_bytes;  /* that a list is worth posting for, unless there are no more */
    nvm_u32 most_posts;   /* of one warp in this launch */
    nvm_u32 is_last;      /* whether warps must wait for the disk, since no launch follows */
    nvm_u32 expects_disk; /* whether the lists are likely to need it */
    nvm_u32 is_in_graph;  /* whether the host polls the ring whatever has ended */
    nvm_u64 is_alone;     /* whether the batch has no other launch, and no pinned warps */
};

/* One set of a table's cache, in one line of the GPU's L2. All zeros is an empty set. */
struct nvm_row_set {
    nvm_u64 tags[NVM_ARRAY_WAYS];
    nvm_u32 lock;   /* scatters to its rows << 1 | 1 while a thread changes a tag or a row */
    nvm_u32 misses; /* since its frequencies were last halved */
    /* How often rows were wanted: the row of each way, and then other rows by their hash. */
    unsigned char frequencies[NVM_ROW_FREQUENCIES];
};

/* What a cache had for one position of a batch. */
struct nvm_row_probe {
    nvm_u64 tag;      /* on a miss, one that only names the row; all ones if it cannot be cached */
    nvm_u32 slot;     /* on a miss, the first of its set */
    nvm_u32 scatters; /* its set's lock word, unlocked */
};

/* The steps of a gather through a cache, each a launch. row_cache.cu describes them. */
enum nvm_row_cache_step {
    NVM_ROW_PROBE = 0,
    NVM_ROW_COPY = 1,
    NVM_ROW_CONFIRM = 2,
    NVM_ROW_ADMIT = 3,
    NVM_ROW_EVICT = 4,
    NVM_ROW_CLEAR = 5
};

struct nvm_row_cache_params {
    struct nvm_gather_batch batch;
    nvm_u64 sets;           /* nvm_row_set[set_count] */
    nvm_u64 slots;          /* `ways` for each set */
    nvm_u64 slot_bytes;     /* a row's, rounded up to a multiple of 16 */
    nvm_u64 reciprocal;     /* (2^64 - 1) / set_count */
    nvm_u64 counter_shards; /* nvm_array_counts[NVM_ARRAY_COUNTER_SHARDS] */
    nvm_u64 probes;         /* an nvm_row_probe for each position */
    nvm_u64 served;         /* what the batch of the other kernels gets as `served` */
    nvm_u64 suspended;      /* 32 bits, not zero while the cache may neither serve nor admit */
    nvm_u64 first_row;      /* CLEAR takes out the rows from this one */
    nvm_u64 end_row;        /* to just before this one */
    nvm_u32 set_count;
    nvm_u32 ways; /* fewer than NVM_ARRAY_WAYS only in a cache of one set */
    nvm_u32 step;
    nvm_u32 threads;
};

enum {
    NVM_SLOT_SCORES = 256,    /* a slot's score is less than this */
    NVM_SLOT_HALF_LIFE = 128, /* counts are halved after this many uses for each slot */
    NVM_SLOT_WINDOW = 4096,   /* the fewest slots among which victims are chosen */
    NVM_SLOT_MOST_USES = 65535
};

/* One part of every row: some bytes of one of its tensors. */
struct nvm_row_part {
    nvm_u64 bytes;
    nvm_u64 place;  /* that of slot 0's, in the slots' memory */
    nvm_u64 stride; /* from each slot's to the next */
};

/* How often a row was wanted. The count has been halved for each period up to this one. */
struct nvm_row_uses {
    unsigned short count;
    unsigned short period;
};

/* A slot of a cache whose rows are used where they are. All zeros is an empty one. */
struct nvm_slot {
    nvm_u64 row;
    nvm_u32 generation; /* the cache's as the row was read */
    nvm_u32 held_by;    /* the number of the acquire that holds it */
    struct nvm_row_uses uses;
    nvm_u32 entry;         /* of the index, which names the slot unless its set was full */
    nvm_u32 is_prefetched; /* whether a prefetch has counted the use of an acquire to come */
    nvm_u32 reserved;
};

struct nvm_slot_state {
    nvm_u64 hits;
    nvm_u64 misses;
    nvm_u64 evictions;
    /* The host raises it as the file changes. It is odd while no row may be kept. */
    nvm_u32 generation;
    nvm_u32 lock;     /* 0, or the nvm_slot_call_kind of the call that is running */
    nvm_u32 acquires; /* that have begun */
    nvm_u32 hand;     /* the first slot of the next window */
};

/* A row that is not cached, and the position that owns it. */
struct nvm_slot_miss {
    nvm_u64 row;
    nvm_u64 position;
};

enum nvm_slot_call_kind { NVM_SLOT_ACQUIRE = 1, NVM_SLOT_PREFETCH = 2 };

/* What the steps of one call tell each other. */
struct nvm_slot_call {
    nvm_u32 has_lock; /* without it, the call changes nothing */
    nvm_u32 generation;
    nvm_u32 acquire; /* the number of the latest, which may be this call */
    nvm_u32 period;
    nvm_u32 hand;
    nvm_u32 distinct; /* rows */
    nvm_u32 misses;
    nvm_u32 filled; /* the misses that have a slot */
    nvm_u32 below;  /* victims whose score is below the threshold */
    nvm_u32 level;  /* slots whose score is the threshold */
    nvm_u32 has_failed;
    nvm_u32 histogram[NVM_SLOT_SCORES];
};

/* The steps of an acquire or a prefetch. slot_cache.cu describes them. */
enum nvm_slot_step {
    NVM_SLOT_BEGIN = 0,
    NVM_SLOT_FIND = 1,
    NVM_SLOT_COUNT = 2,
    NVM_SLOT_EVICT = 3,
    NVM_SLOT_ASSIGN = 4,
    NVM_SLOT_END = 5
};

struct nvm_slot_params {
    /* Its memory gets 64 bits for each position, unless the call is a prefetch. */
    struct nvm_gather_batch batch;
    nvm_u64 state;        /* an nvm_slot_state */
    nvm_u64 slots;        /* nvm_slot[slot_count] */
    nvm_u64 index;        /* NVM_ARRAY_WAYS entries of 32 bits for each set: 0, or a slot plus 1 */
    nvm_u64 history;      /* 64 bits for each entry: the uses of a row that was evicted */
    nvm_u64 reciprocal;   /* (2^64 - 1) / set_count */
    nvm_u64 parts;        /* nvm_row_part[part_count] */
    nvm_u64 part_offsets; /* 64 bits for each part of each row; or 0, if the batch places rows */
    nvm_u64 call;         /* an nvm_slot_call */
    nvm_u64 missed;       /* an nvm_slot_miss for each position */
    /* These four have 32-bit items. */
    nvm_u64 owners;   /* a hash table of 2^owner_bits rows, each as its owner's position plus 1 */
    nvm_u64 owner_of; /* for each position */
    nvm_u64 slot_of;  /* for each position that owns its row */
    nvm_u64 victims;
    nvm_u64 ranges; /* an nvm_range for each part of `most_misses` rows, with no first piece */
    nvm_u64 timeout_ns;
    nvm_u32 slot_count;
    nvm_u32 set_count;
    nvm_u32 part_count;
    nvm_u32 owner_bits;
    nvm_u32 most_misses;
    nvm_u32 window;     /* the slots among which victims are chosen */
    nvm_u32 kind;       /* an nvm_slot_call_kind */
    nvm_u32 has_failed; /* whether the host could not launch the reads */
    nvm_u32 first_step; /* a launch of more than one step is one block */
    nvm_u32 last_step;
    nvm_u32 threads;
    nvm_u32 reserved;
};

/* The steps of a sort, each a launch. sort.cu describes them. */
enum nvm_sort_step {
    NVM_SORT_CLEAR = 0,
    NVM_SORT_CLAIM = 1,
    NVM_SORT_COUNT = 2,
    NVM_SORT_RANK = 3,
    NVM_SORT_SCAN = 4,
    NVM_SORT_SCAN_SEGMENTS = 5,
    NVM_SORT_SCATTER = 6,
    NVM_SORT_REPEAT = 7
};

/* The arrays have 32-bit items. */
struct nvm_sort_params {
    struct nvm_gather_batch batch;
    nvm_u64 owners;   /* a hash table of 2^owner_bits rows, each as its owner's position plus 1 */
    nvm_u64 sizes;    /* `buckets` for rows that are read in place, and as many for the others */
    nvm_u64 segments; /* one for each NVM_SORT_SEGMENT of those, and one more */
    nvm_u64 keys;     /* for each position, its bucket, or that it has none */
    nvm_u64 ranks;    /* and its place there, or for a repeat its row's owner */
    nvm_u64 refused;  /* one item, not zero if a scatter has an index that names no row */
    /* These three are 0 unless rows are grouped by the block that they start in. */
    nvm_u64 blocks;  /* a hash table like `owners`, of blocks, each as its group's leader plus 1 */
    nvm_u64 leaders; /* for each position, the leader of its group */
    nvm_u64
        members; /* for each leader, its group's size, and then the group's place in its bucket */
    nvm_u32 block_shift;
    nvm_u32 run_shift; /* a run of rows lies in an aligned window of 2^this bytes */
    nvm_u32 owner_bits;
    nvm_u32 buckets;
    nvm_u32 row_shift; /* a row's bucket is its number without this many bits */
    nvm_u32 step;
    nvm_u64 threads;
};

struct nvm_ranges_params {
    struct nvm_gather_batch batch;
    struct nvm_integers lengths;
    struct nvm_integers places; /* at the address 0, each range follows the one before */
    nvm_u64 capacity;           /* of the caller's array */
    nvm_u64 drive_bytes;
    struct nvm_pieces pieces;
    nvm_u64 sums_segments; /* whether it is the second step */
    nvm_u64 threads;
};

#endif /* NVM_GATHER_H */
