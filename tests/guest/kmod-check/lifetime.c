// Scenarios about when pins end, and what the drive is doing then.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "nvme.h"
#include "scenarios.h"

enum { READS = 16 };

struct reader {
    struct drive drive;
    struct buffer host, gpu;
};

// Leaves reads in flight into both kinds of memory.
static struct reader start_reading(const char* node) {
    struct reader reader = {.drive = drive_open(node, NVM_MEMORY_GPU, 1)};
    reader.host = buffer_pinned(reader.drive.fd, NVM_MEMORY_HOST, GPU_PAGE);
    reader.gpu = buffer_pinned(reader.drive.fd, NVM_MEMORY_GPU, GPU_PAGE);
    drive_submit_reads(&reader.drive, &reader.host, READS);
    drive_submit_reads(&reader.drive, &reader.gpu, READS);
    // Lets QEMU fetch them before any reset: see pause_holder in lib.sh.
    usleep(5000);
    return reader;
}

// Replaces each read that completes, for as long as the drive is there.
static void read_until_gone(struct reader* reader) {
    drive_wait(&reader->drive);
    puts("ready");
    for (unsigned turn = 0; drive_register(&reader->drive, REG_CSTS) != UINT32_MAX;) {
        if (drive_reap(&reader->drive)) {
            drive_submit_reads(&reader->drive, turn++ % 2 ? &reader->gpu : &reader->host, 1);
        }
        usleep(2000);
    }
}

void keep_reading(const char* node, char**) {
    struct reader reader = start_reading(node);
    read_until_gone(&reader);
    FAIL("%s went away", node);
}

// Checks what a removal leaves, then keeps the node open until it is killed.
void check_removal(const char* node, char**) {
    struct reader reader = start_reading(node);
    struct drive* drive = &reader.drive;
    read_until_gone(&reader);

    struct nvm_ioctl_info info;
    while (request(drive->fd, NVM_IOCTL_INFO, &info) == 0) usleep(10000);
    check_nothing_is_pinned();
    EXPECT(ENODEV, request(drive->fd, NVM_IOCTL_INFO, &info));
    EXPECT(ENODEV, buffer_unpin(drive->fd, &reader.gpu));
    EXPECT(ENODEV, buffer_pin(drive->fd, &reader.host));
    EXPECT(ENODEV, request(drive->fd, NVM_IOCTL_STOP_DMA, NULL));
    EXPECT(ENODEV, request(drive->fd, NVM_IOCTL_ALLOW_DMA, NULL));
    EXPECT(ENODEV, try_mmap(drive->fd, HOST_PAGE, MAP_SHARED, 0));
    puts("revoked");

    // The next device at this address must stay out of reach, and doorbells must not hide that.
    for (;;) {
        drive->regs[(REG_DOORBELLS + REG_CSTS) / 4] = 0;
        CHECK(drive_register(drive, REG_CSTS) == UINT32_MAX);
        usleep(10000);
    }
}

enum step { CLOSE_NODE, UNMAP_BAR, FREE_HOST, FREE_GPU, STEPS };

static void take_step(struct reader* reader, enum step step) {
    if (step == CLOSE_NODE) CHECK(close(reader->drive.fd) == 0);
    if (step == UNMAP_BAR) CHECK(munmap((void*)reader->drive.regs, BAR_LENGTH) == 0);
    if (step == FREE_HOST) buffer_free(&reader->host);
    if (step == FREE_GPU) {
        buffer_free(&reader->gpu);
        buffer_free(&reader->drive.control);
    }
}

static void close_in_order(const char* node, const enum step* order) {
    struct reader reader = start_reading(node);
    int references = 2;
    for (int i = 0; i < STEPS; i++) {
        take_step(&reader, order[i]);
        references -= order[i] == CLOSE_NODE || order[i] == UNMAP_BAR;
        EXPECT(references ? EBUSY : 0, try_open(node));
        CHECK(mock_counter("pins") == (references ? 2 : 0));
        CHECK(bytes_charged() == (references ? GPU_PAGE : 0));
        // A pin keeps the GPU's driver loaded, even after the process has freed its memory.
        CHECK(!references || mock_counter("../refcnt") > 0);
    }
    CHECK(mock_counter("../refcnt") == 0);
    check_nothing_is_pinned();
}

void check_close_orders(const char* node, char**) {
    int orders = 0;
    for (unsigned digits = 0; digits < 1 << 2 * STEPS; digits++) {
        enum step order[STEPS];
        unsigned seen = 0;
        for (int i = 0; i < STEPS; i++) {
            order[i] = digits >> 2 * i & 3;
            seen |= 1 << order[i];
        }
        if (seen != (1 << STEPS) - 1) continue;
        close_in_order(node, order);
        orders++;
    }
    CHECK(orders == 24);
    CHECK(mock_counter("live_unpins") == 0);
}

static bool is_bus_master(int fd) {
    struct nvm_ioctl_info info;
    char path[64];
    uint8_t config[5];
    EXPECT(0, request(fd, NVM_IOCTL_INFO, &info));
    snprintf(path, sizeof(path), "/sys/bus/pci/devices/%04x:%02x:%02x.%x/config", info.pci_domain,
             info.pci_bus, info.pci_device, info.pci_function);
    FILE* file = fopen(path, "r");
    CHECK(file && fread(config, 1, sizeof(config), file) == sizeof(config));
    fclose(file);
    return config[4] & 4;
}

void check_stop_dma(const char* node, char**) {
    static const uint8_t zeros[GPU_PAGE];
    struct reader reader = start_reading(node);
    struct drive* drive = &reader.drive;
    CHECK(is_bus_master(drive->fd));

    for (int i = 0; i < 2; i++) EXPECT(0, request(drive->fd, NVM_IOCTL_STOP_DMA, NULL));
    CHECK(!is_bus_master(drive->fd));
    CHECK(!(drive_register(drive, REG_CSTS) & CSTS_READY));

    // Longer than the reads would have taken: nothing arrives, even once DMA is allowed.
    const struct buffer* buffers[] = {&reader.host, &reader.gpu, &drive->control};
    for (int i = 0; i < 3; i++) memset(buffers[i]->data, 0, GPU_PAGE);
    EXPECT(0, request(drive->fd, NVM_IOCTL_ALLOW_DMA, NULL));
    usleep(400000);
    for (int i = 0; i < 3; i++) CHECK(memcmp(buffers[i]->data, zeros, GPU_PAGE) == 0);

    // The pins have stayed, and allowing DMA twice does not disturb the controller.
    drive_start(drive);
    EXPECT(0, request(drive->fd, NVM_IOCTL_ALLOW_DMA, NULL));
    drive_round_trip(drive, &reader.host);
    drive_round_trip(drive, &reader.gpu);
}

enum { ROUNDS = 100 };

static void* pin_and_unpin(void* fd) {
    for (int round = 0; round < ROUNDS; round++) {
        struct buffer buffer =
            buffer_pinned(*(int*)fd, round % 2 ? NVM_MEMORY_GPU : NVM_MEMORY_HOST, GPU_PAGE);
        EXPECT(0, try_mmap(*(int*)fd, BAR_LENGTH, MAP_SHARED, 0));
        EXPECT(0, buffer_unpin(*(int*)fd, &buffer));
        buffer_free(&buffer);
    }
    return NULL;
}

// Rounds with I/O for each kind of memory, while a second thread pins and maps too.
void check_pin_rounds(const char* node, char**) {
    struct drive drive = drive_open(node, NVM_MEMORY_HOST, 1);
    long pinned = host_pages_pinned();
    uint64_t last_handle = drive.control.handle;
    pthread_t other;
    EXPECT(0, pthread_create(&other, NULL, pin_and_unpin, &drive.fd));

    for (int round = 0; round < ROUNDS; round++) {
        for (uint32_t memory = NVM_MEMORY_HOST; memory <= NVM_MEMORY_GPU; memory++) {
            struct buffer buffer = buffer_pinned(drive.fd, memory, (1 + round % 2) * GPU_PAGE);
            CHECK(buffer.handle > last_handle);
            last_handle = buffer.handle;
            drive_round_trip(&drive, &buffer);
            EXPECT(0, buffer_unpin(drive.fd, &buffer));
            buffer_free(&buffer);
        }
    }
    EXPECT(0, pthread_join(other, NULL));
    CHECK(host_pages_pinned() == pinned && mock_counter("pins") == 0);
    drive_close(&drive);
    check_nothing_is_pinned();
}
