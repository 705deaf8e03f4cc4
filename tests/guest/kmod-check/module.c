#include "module.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

int try_open(const char* node) {
    int fd = open(node, O_RDWR);
    if (fd < 0) return errno;
    close(fd);
    return 0;
}

int open_node(const char* node) {
    int fd = open(node, O_RDWR);
    CHECK(fd >= 0);
    return fd;
}

int request(int fd, unsigned long number, void* argument) {
    int result = ioctl(fd, number, argument);
    CHECK(result <= 0);
    return result ? errno : 0;
}

int try_mmap(int fd, size_t length, int flags, size_t offset) {
    void* mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, fd, offset);
    if (mapping == MAP_FAILED) return errno;
    munmap(mapping, length);
    return 0;
}

size_t page_size(uint32_t memory) { return memory == NVM_MEMORY_GPU ? GPU_PAGE : HOST_PAGE; }

struct buffer buffer_allocate(uint32_t memory, size_t size) {
    int fd = memory == NVM_MEMORY_GPU ? open_node("/dev/nv-p2p-mock") : -1;
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    struct buffer buffer = {
        .data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0),
        .size = size,
        .memory = memory,
        .bus = calloc(size / HOST_PAGE, sizeof(uint64_t)),
    };
    CHECK(buffer.data != MAP_FAILED && buffer.bus);
    if (fd >= 0) close(fd);
    return buffer;
}

struct buffer buffer_pinned(int fd, uint32_t memory, size_t size) {
    struct buffer buffer = buffer_allocate(memory, size);
    EXPECT(0, buffer_pin(fd, &buffer));
    return buffer;
}

struct nvm_ioctl_pin pin_request(const struct buffer* buffer) {
    return (struct nvm_ioctl_pin){
        .address = (uintptr_t)buffer->data,
        .length = buffer->size,
        .bus_addresses = (uintptr_t)buffer->bus,
        .memory = buffer->memory,
    };
}

int export_dma_buf(const struct buffer* buffer) {
    uint64_t range[] = {(uintptr_t)buffer->data, buffer->size};
    int mock = open_node("/dev/nv-p2p-mock"), exported = ioctl(mock, _IOW('m', 1, range), range);
    CHECK(exported >= 0);
    close(mock);
    return exported;
}

// Only the pin then holds the dma-buf.
static int import(int fd, struct buffer* buffer) {
    struct nvm_ioctl_import import = {
        .length = buffer->size,
        .bus_addresses = (uintptr_t)buffer->bus,
        .fd = export_dma_buf(buffer),
    };
    int error = request(fd, NVM_IOCTL_IMPORT, &import);
    close(import.fd);
    buffer->handle = import.handle;
    // Each GPU page is whole on the bus.
    for (size_t page = 0; page < buffer->size / GPU_PAGE; page++) {
        buffer->bus[page] = buffer->bus[page * (GPU_PAGE / HOST_PAGE)];
    }
    return error;
}

int buffer_pin(int fd, struct buffer* buffer) {
    if (buffer->memory == NVM_MEMORY_GPU && getenv("BY_DMA_BUF")) return import(fd, buffer);
    struct nvm_ioctl_pin pin = pin_request(buffer);
    int error = request(fd, NVM_IOCTL_PIN, &pin);
    buffer->handle = pin.handle;
    return error;
}

int buffer_unpin(int fd, const struct buffer* buffer) {
    return request(fd, NVM_IOCTL_UNPIN, &(uint64_t){buffer->handle});
}

void buffer_free(struct buffer* buffer) {
    CHECK(munmap(buffer->data, buffer->size) == 0);
    free(buffer->bus);
}

uint64_t buffer_bus(const struct buffer* buffer, size_t offset) {
    size_t page = page_size(buffer->memory);
    return buffer->bus[offset / page] + offset % page;
}

// The number after `key` in a file.
static long number_in(const char* path, const char* key) {
    char text[16 * KIB] = {0};
    FILE* file = fopen(path, "r");
    CHECK(file && fread(text, 1, sizeof(text) - 1, file) > 0);
    fclose(file);
    const char* place = strstr(text, key);
    CHECK(place);
    return atol(place + strlen(key));
}

long host_pages_pinned(void) {
    // The totals lag behind each CPU's own counts until this.
    int fd = open("/proc/sys/vm/stat_refresh", O_WRONLY);
    CHECK(write(fd, "1", 1) == 1);
    close(fd);
    return number_in("/proc/vmstat", "nr_foll_pin_acquired") -
           number_in("/proc/vmstat", "nr_foll_pin_released");
}

long bytes_charged(void) { return number_in("/proc/self/status", "VmPin:") * KIB; }

long mock_counter(const char* name) {
    char path[128];
    snprintf(path, sizeof(path), "/sys/module/nv_p2p_mock/parameters/%s", name);
    return number_in(path, "");
}

void check_nothing_is_pinned(void) {
    CHECK(host_pages_pinned() == 0);
    CHECK(bytes_charged() == 0);
    CHECK(mock_counter("pins") == 0);
}
