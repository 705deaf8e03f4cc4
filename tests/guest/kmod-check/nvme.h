// Just enough of an NVMe driver to move data through the module, with one I/O queue.
#pragma once

#include <stdbool.h>

#include "module.h"

enum { REG_CAP = 0, REG_CC = 0x14, REG_CSTS = 0x1c, REG_AQA = 0x24, REG_ASQ = 0x28 };
enum { REG_ACQ = 0x30, REG_DOORBELLS = 0x1000, BAR_LENGTH = 0x2000 };
enum { CC_ENABLE = 1, CSTS_READY = 1 };
enum { OP_WRITE = 1, OP_READ = 2 };
enum { QUEUE_ENTRIES = 64 };

struct queue {
    unsigned id, tail, head, phase;
    volatile uint32_t *submissions, *completions;
};

struct drive {
    int fd;
    volatile uint32_t* regs;
    // The rings, a page for Identify and a page for a PRP list.
    struct buffer control;
    struct queue admin, io;
    uint32_t nsid, block_size, max_transfer;
};

static inline uint32_t drive_register(const struct drive* drive, unsigned offset) {
    return drive->regs[offset / 4];
}

// Opens the node and starts the controller, with its queues in that kind of memory.
struct drive drive_open(const char* node, uint32_t memory, uint32_t nsid);
// Starts a disabled controller.
void drive_start(struct drive* drive);
void drive_close(struct drive* drive);

// Moves a whole buffer from or to the start of the namespace.
void drive_transfer(struct drive* drive, unsigned opcode, const struct buffer* buffer);
// Writes a fresh pattern through `buffer`, and checks that it reads back.
void drive_round_trip(struct drive* drive, const struct buffer* buffer);

// Submits one-page reads into `buffer`, and does not wait.
void drive_submit_reads(struct drive* drive, const struct buffer* buffer, unsigned count);
// Takes a completion of the I/O queue, if there is one.
bool drive_reap(struct drive* drive);
void drive_wait(struct drive* drive);
