// Scenarios in which the bus addresses have to be right.
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"
#include "nvme.h"
#include "scenarios.h"

static void read_file(const char* path, void* data, size_t size) {
    FILE* file = fopen(path, "r");
    CHECK(file && fread(data, 1, size, file) == size);
    fclose(file);
}

// The namespace starts with the MiB in one file, and is left with the MiB in another.
void check_exchange(const char* node, char** arguments) {
    static uint8_t contents[MIB];
    uint32_t memory = parse_memory(arguments[0]);
    struct drive drive = drive_open(node, memory, atoi(arguments[1]));
    struct buffer buffer = buffer_pinned(drive.fd, memory, MIB);

    read_file(arguments[2], contents, MIB);
    drive_transfer(&drive, OP_READ, &buffer);
    CHECK(memcmp(buffer.data, contents, MIB) == 0);

    read_file(arguments[3], contents, MIB);
    memcpy(buffer.data, contents, MIB);
    drive_transfer(&drive, OP_WRITE, &buffer);
}

void check_round_trip(const char* node, char** arguments) {
    uint32_t memory = parse_memory(arguments[0]);
    struct drive drive = drive_open(node, memory, 1);
    struct buffer buffer = buffer_pinned(drive.fd, memory, 4 * GPU_PAGE);
    drive_round_trip(&drive, &buffer);
}

static size_t count_runs(const struct buffer* buffer) {
    size_t page = page_size(buffer->memory), runs = 1;
    for (size_t i = 1; i < buffer->size / page; i++) {
        runs += buffer->bus[i] != buffer->bus[i - 1] + page;
    }
    return runs;
}

// From the page tables, without touching the page.
static uint64_t physical_address(const volatile void* address) {
    uint64_t entry;
    int fd = open("/proc/self/pagemap", O_RDONLY);
    CHECK(pread(fd, &entry, 8, (uintptr_t)address / HOST_PAGE * 8) == 8);
    close(fd);
    CHECK(entry >> 63);
    return (entry & ((1ull << 55) - 1)) * HOST_PAGE;
}

static void check_scattered_pages(struct drive* drive, bool iommu) {
    struct buffer buffer = buffer_allocate(NVM_MEMORY_HOST, MIB);
    size_t pages = MIB / HOST_PAGE, high = 0, neighbours = 0;
    for (size_t i = 0; i < pages; i++) buffer.data[i * 37 % pages * HOST_PAGE] = 1;
    EXPECT(0, buffer_pin(drive->fd, &buffer));

    for (uint64_t i = 0, last = 0; i < pages; i++) {
        uint64_t physical = physical_address(buffer.data + i * HOST_PAGE);
        high += physical >> 32 != 0;
        neighbours += physical == last + HOST_PAGE;
        last = physical;
        CHECK(iommu || buffer.bus[i] == physical);
    }
    // Otherwise this would show nothing about the DMA mask, or about merging.
    CHECK(high > 0 && neighbours < pages / 2);
    CHECK(!iommu || count_runs(&buffer) == 1);
    drive_round_trip(drive, &buffer);
}

static void check_huge_page(struct drive* drive) {
    struct buffer buffer = buffer_allocate(NVM_MEMORY_HOST, 2 * MIB);
    buffer.data = mmap(NULL, buffer.size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
    CHECK(buffer.data != MAP_FAILED);
    EXPECT(0, buffer_pin(drive->fd, &buffer));
    CHECK(count_runs(&buffer) == 1);
    drive_round_trip(drive, &buffer);
}

static void check_gpu_pages(struct drive* drive, bool iommu) {
    struct buffer whole = buffer_pinned(drive->fd, NVM_MEMORY_GPU, MIB);
    CHECK((uintptr_t)whole.data % GPU_PAGE == 0);
    // An IOMMU may happen to give scattered pages neighbouring addresses.
    CHECK(iommu || count_runs(&whole) == MIB / GPU_PAGE);
    CHECK(atomic_fetch_add((_Atomic uint64_t*)whole.data, 3) == 0 && whole.data[0] == 3);

    // A second pin, of the middle of the same allocation.
    struct buffer part = whole;
    part.data += 3 * GPU_PAGE;
    part.size = 2 * GPU_PAGE;
    EXPECT(0, buffer_pin(drive->fd, &part));
    EXPECT(0, buffer_unpin(drive->fd, &whole));
    drive_round_trip(drive, &part);
}

static void check_bar_is_filled(int fd, size_t size) {
    uint8_t* bar = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    uint8_t* doorbells = mmap(NULL, HOST_PAGE, PROT_WRITE, MAP_SHARED, fd, REG_DOORBELLS);
    CHECK(bar != MAP_FAILED && doorbells != MAP_FAILED);

    // pagemap hides I/O memory, so count the faults that touching it takes instead.
    struct rusage before, after;
    // The first call takes the faults of the call itself.
    for (int i = 0; i < 2; i++) getrusage(RUSAGE_SELF, &before);
    uint32_t capabilities = *(volatile uint32_t*)bar;
    (void)*(volatile uint32_t*)(bar + size - HOST_PAGE);
    uint32_t doorbell = *(volatile uint32_t*)doorbells;
    getrusage(RUSAGE_SELF, &after);
    CHECK(after.ru_minflt == before.ru_minflt);
    CHECK(capabilities != 0 && capabilities != UINT32_MAX && doorbell != capabilities);
}

void check_addresses(const char* node, char**) {
    struct drive drive = drive_open(node, NVM_MEMORY_HOST, 1);
    struct nvm_ioctl_info info;
    EXPECT(0, request(drive.fd, NVM_IOCTL_INFO, &info));
    check_bar_is_filled(drive.fd, info.bar0_size);
    check_scattered_pages(&drive, info.features & NVM_FEATURE_IOMMU);
    check_huge_page(&drive);
    check_gpu_pages(&drive, info.features & NVM_FEATURE_IOMMU);
}

// The numbers are spelled out: they are libnvm's, whatever our header says.
void check_legacy(const char* node, char**) {
    const unsigned long map[] = {[NVM_MEMORY_HOST] = 0x40188001, [NVM_MEMORY_GPU] = 0x40188002};
    const unsigned long unmap = 0x40088003;
    struct drive drive = drive_open(node, NVM_MEMORY_HOST, 1);
    long pinned = host_pages_pinned();

    for (uint32_t memory = NVM_MEMORY_HOST; memory <= NVM_MEMORY_GPU; memory++) {
        struct buffer buffer = buffer_allocate(memory, 2 * GPU_PAGE);
        // libnvm passes addresses that are not aligned.
        uint64_t fields[] = {(uintptr_t)buffer.data + 256, buffer.size / page_size(memory),
                             (uintptr_t)buffer.bus};
        EXPECT(0, request(drive.fd, map[memory], fields));
        drive_round_trip(&drive, &buffer);
        EXPECT(0, request(drive.fd, unmap, &fields[0]));
        EXPECT(EINVAL, request(drive.fd, unmap, &fields[0]));
        CHECK(host_pages_pinned() == pinned && mock_counter("pins") == 0);

        // This one is left for close.
        EXPECT(0, request(drive.fd, map[memory], fields));
        pinned = host_pages_pinned();
        fields[1] = 0;
        EXPECT(EINVAL, request(drive.fd, map[memory], fields));
        fields[1] = (1ull << 52) + 1;
        EXPECT(EINVAL, request(drive.fd, map[memory], fields));
    }

    // Neither kind of request releases the other's pins.
    EXPECT(EINVAL, request(drive.fd, unmap, &drive.control.data));
    for (uint64_t handle = 0; handle < 8; handle++) {
        if (handle == drive.control.handle) continue;
        EXPECT(ENOENT, request(drive.fd, NVM_IOCTL_UNPIN, &handle));
    }
    drive_close(&drive);
    check_nothing_is_pinned();
}
