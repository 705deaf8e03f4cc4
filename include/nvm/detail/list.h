/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A ring of lists, in pinned host memory, by which the library's kernels ask CPU threads for bytes
 * of files. It is no interface.
 *
 * Each warp has one list, and uses it again and again:
 *  1. The warp fills in the entries, and for a write the data. It sets `reply` to POSTED.
 *  2. It takes a ticket, and stores its post at that ticket's place.
 *  3. A CPU thread takes the posts in the order of their tickets, and copies the cached entries.
 *  4. If any needs the disk, the thread counts the list in `waiting`, and replies WAITING. For a
 *     list that `expects_disk`, it does that before it looks at the entries.
 *  5. The thread replies DONE or FAILED, which gives the list back. It then counts it out.
 */
#ifndef NVM_DETAIL_LIST_H
#define NVM_DETAIL_LIST_H

enum {
    NVM_LIST_ENTRIES = 512,
    /* The bytes that a list is meant to move. */
    NVM_LIST_PAYLOAD = 65536,
    /* That, and the padding that gives each entry's data the alignment of its place on the GPU. */
    NVM_LIST_BYTES = NVM_LIST_PAYLOAD + 16 * NVM_LIST_ENTRIES,
    /* The CPU's cost of an entry, as the bytes that it could copy in that time. */
    NVM_LIST_ENTRY_COST = 64,
    /* A post has the list's number in this many bits, and its ticket plus one above them. */
    NVM_LIST_NUMBER_BITS = 8,
    NVM_RING_LISTS = 1 << NVM_LIST_NUMBER_BITS,
    /* A reply has the state in this many bits, and above them the bytes that took a system call. */
    NVM_LIST_STATE_BITS = 8
};

enum nvm_list_state {
    NVM_LIST_POSTED = 1,
    NVM_LIST_WAITING = 2,
    NVM_LIST_DONE = 3,
    NVM_LIST_FAILED = 4,
    /* The host has given up on it, but a thread may still use it. FAILED follows once none does. */
    NVM_LIST_STUCK = 5
};

struct nvm_list_entry {
    unsigned long long offset; /* on the drive */
    unsigned int position;     /* in the list's data */
    unsigned int bytes;
};

struct nvm_list {
    unsigned int reply;
    unsigned int count;
    unsigned long long batch; /* tells the host whose failure this list's would be */
    unsigned int expects_disk;
    unsigned char padding[108];
    struct nvm_list_entry entries[NVM_LIST_ENTRIES];
    unsigned char data[NVM_LIST_BYTES];
};

/* The ring's lists follow this. */
struct nvm_list_ring {
    unsigned int waiting;
    unsigned char padding[124];
    unsigned int ended_batches;
    unsigned char more_padding[124];
    unsigned int posts[NVM_RING_LISTS];
};

#endif /* NVM_DETAIL_LIST_H */
