#include "nvme.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { OP_CREATE_SQ = 1, OP_CREATE_CQ = 5, OP_IDENTIFY = 6 };
enum { ADMIN_SQ, ADMIN_CQ, IO_SQ, IO_CQ, IDENTIFY, PRP_LIST };
enum { PATIENCE_SECONDS = 20 };

struct command {
    uint16_t opcode, id;
    uint32_t nsid;
    uint64_t unused[2], prp[2];
    uint32_t dword10, dword11, dword12, rest[3];
};

static void* control_page(const struct drive* drive, unsigned page) {
    return drive->control.data + page * NVME_PAGE;
}

static uint64_t control_bus(const struct drive* drive, unsigned page) {
    return buffer_bus(&drive->control, page * NVME_PAGE);
}

static void be_patient(time_t start, const char* what) {
    if (time(NULL) - start > PATIENCE_SECONDS) FAIL("timed out waiting for %s", what);
    usleep(100);
}

// The guests' controllers have a doorbell stride of four bytes.
static void ring(struct drive* drive, unsigned doorbell, unsigned value) {
    // The drive must see our use of the ring before it sees the doorbell move.
    atomic_thread_fence(memory_order_seq_cst);
    drive->regs[REG_DOORBELLS / 4 + doorbell] = value;
}

static void submit(struct drive* drive, struct queue* queue, struct command command) {
    command.id = queue->tail;
    memcpy((struct command*)queue->submissions + queue->tail, &command, sizeof(command));
    queue->tail = (queue->tail + 1) % QUEUE_ENTRIES;
    ring(drive, 2 * queue->id, queue->tail);
}

static bool reap(struct drive* drive, struct queue* queue) {
    uint32_t status = queue->completions[4 * queue->head + 3] >> 16;
    if ((status & 1) != queue->phase) return false;
    // The data may be read only after the phase that announces it.
    atomic_thread_fence(memory_order_acquire);
    if (status >> 1) FAIL("a command on queue %u ended with status %#x", queue->id, status >> 1);
    queue->head = (queue->head + 1) % QUEUE_ENTRIES;
    queue->phase ^= queue->head == 0;
    ring(drive, 2 * queue->id + 1, queue->head);
    return true;
}

static void wait_on(struct drive* drive, struct queue* queue) {
    for (time_t start = time(NULL); !reap(drive, queue);) be_patient(start, "a completion");
}

static void administer(struct drive* drive, struct command command, unsigned page) {
    command.prp[0] = control_bus(drive, page);
    submit(drive, &drive->admin, command);
    wait_on(drive, &drive->admin);
}

static void set_address(struct drive* drive, unsigned offset, uint64_t address) {
    drive->regs[offset / 4] = address;
    drive->regs[offset / 4 + 1] = address >> 32;
}

static struct queue queue_at(const struct drive* drive, unsigned id, unsigned sq, unsigned cq) {
    memset(control_page(drive, cq), 0, NVME_PAGE);
    return (struct queue){.id = id,
                          .phase = 1,
                          .submissions = control_page(drive, sq),
                          .completions = control_page(drive, cq)};
}

static void identify(struct drive* drive) {
    const uint8_t* data = control_page(drive, IDENTIFY);
    administer(drive, (struct command){.opcode = OP_IDENTIFY, .dword10 = 1}, IDENTIFY);
    unsigned mdts = data[77];
    // One page of PRP entries describes 2^9 pages.
    CHECK(mdts >= 1 && mdts <= 9);
    drive->max_transfer = NVME_PAGE << mdts;

    administer(drive, (struct command){.opcode = OP_IDENTIFY, .nsid = drive->nsid}, IDENTIFY);
    unsigned format = data[26] & 0xf;
    drive->block_size = 1u << data[128 + 4 * format + 2];
    CHECK(drive->block_size >= 512);
}

void drive_start(struct drive* drive) {
    // The module promises this after open, and after it has stopped DMA.
    CHECK(!(drive_register(drive, REG_CC) & CC_ENABLE));
    CHECK(!(drive_register(drive, REG_CSTS) & CSTS_READY));

    drive->admin = queue_at(drive, 0, ADMIN_SQ, ADMIN_CQ);
    drive->io = queue_at(drive, 1, IO_SQ, IO_CQ);
    drive->regs[REG_AQA / 4] = (QUEUE_ENTRIES - 1) << 16 | (QUEUE_ENTRIES - 1);
    set_address(drive, REG_ASQ, control_bus(drive, ADMIN_SQ));
    set_address(drive, REG_ACQ, control_bus(drive, ADMIN_CQ));
    // The cleared rings must be in memory before the controller starts.
    atomic_thread_fence(memory_order_seq_cst);
    drive->regs[REG_CC / 4] = 4 << 20 | 6 << 16 | CC_ENABLE;
    for (time_t start = time(NULL); !(drive_register(drive, REG_CSTS) & CSTS_READY);) {
        be_patient(start, "CSTS.RDY");
    }

    identify(drive);
    struct command create = {.opcode = OP_CREATE_CQ, .dword11 = 1};
    create.dword10 = (QUEUE_ENTRIES - 1) << 16 | drive->io.id;
    administer(drive, create, IO_CQ);
    create.opcode = OP_CREATE_SQ;
    create.dword11 |= drive->io.id << 16;
    administer(drive, create, IO_SQ);
}

struct drive drive_open(const char* node, uint32_t memory, uint32_t nsid) {
    struct drive drive = {.fd = open_node(node), .nsid = nsid};
    drive.regs = mmap(NULL, BAR_LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, drive.fd, 0);
    CHECK(drive.regs != MAP_FAILED);
    drive.control = buffer_pinned(drive.fd, memory, GPU_PAGE);
    drive_start(&drive);
    return drive;
}

void drive_close(struct drive* drive) {
    CHECK(munmap((void*)drive->regs, BAR_LENGTH) == 0);
    CHECK(close(drive->fd) == 0);
    buffer_free(&drive->control);
}

// A command of over two pages takes the one PRP list, so wait for it before the next.
static void submit_io(struct drive* drive, unsigned opcode, const struct buffer* buffer,
                      size_t offset, size_t length) {
    struct command command = {.opcode = opcode,
                              .nsid = drive->nsid,
                              .prp = {buffer_bus(buffer, offset)},
                              .dword10 = offset / drive->block_size,
                              .dword12 = length / drive->block_size - 1};
    uint64_t* rest = &command.prp[1];
    if (length > 2 * NVME_PAGE) {
        command.prp[1] = control_bus(drive, PRP_LIST);
        rest = control_page(drive, PRP_LIST);
    }
    for (size_t at = NVME_PAGE; at < length; at += NVME_PAGE) {
        *rest++ = buffer_bus(buffer, offset + at);
    }
    submit(drive, &drive->io, command);
}

void drive_transfer(struct drive* drive, unsigned opcode, const struct buffer* buffer) {
    if (opcode == OP_READ) memset(buffer->data, 0xa5, buffer->size);
    for (size_t offset = 0, length; offset < buffer->size; offset += length) {
        length = buffer->size - offset;
        if (length > drive->max_transfer) length = drive->max_transfer;
        submit_io(drive, opcode, buffer, offset, length);
        drive_wait(drive);
    }
}

void drive_round_trip(struct drive* drive, const struct buffer* buffer) {
    static uint64_t round;
    uint64_t first = (uint64_t)getpid() << 48 | ++round << 32;
    uint64_t* words = (uint64_t*)buffer->data;
    for (size_t i = 0; i < buffer->size / 8; i++) words[i] = first + i;
    drive_transfer(drive, OP_WRITE, buffer);
    drive_transfer(drive, OP_READ, buffer);
    for (size_t i = 0; i < buffer->size / 8; i++) CHECK(words[i] == first + i);
}

void drive_submit_reads(struct drive* drive, const struct buffer* buffer, unsigned count) {
    for (size_t i = 0; i < count; i++) {
        submit_io(drive, OP_READ, buffer, i * NVME_PAGE % buffer->size, NVME_PAGE);
    }
}

bool drive_reap(struct drive* drive) { return reap(drive, &drive->io); }

void drive_wait(struct drive* drive) { wait_on(drive, &drive->io); }
