// Scenarios in which the module has to refuse, and leave nothing behind.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "nvme.h"
#include "scenarios.h"

// Pins `buffer` with one field of the request changed.
#define PIN_WITH(fd, buffer, field, value)                \
    ({                                                    \
        struct nvm_ioctl_pin pin_ = pin_request(&buffer); \
        pin_.field = (value);                             \
        request(fd, NVM_IOCTL_PIN, &pin_);                \
    })

static void check_bad_pins(int fd, uint32_t memory) {
    struct buffer buffer = buffer_allocate(memory, 2 * GPU_PAGE);
    uint64_t page = page_size(memory), address = (uintptr_t)buffer.data;
    EXPECT(EINVAL, PIN_WITH(fd, buffer, memory, 0));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, memory, 3));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, flags, 1));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, length, 0));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, length, page / 2));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, length, NVM_PIN_MAX_LENGTH + page));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, length, -page));
    EXPECT(memory == NVM_MEMORY_HOST ? ENOMEM : EFAULT,
           PIN_WITH(fd, buffer, length, NVM_PIN_MAX_LENGTH));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, address, address + page / 2));
    EXPECT(EINVAL, PIN_WITH(fd, buffer, address, -page));
    EXPECT(EFAULT, PIN_WITH(fd, buffer, address, 0));
    EXPECT(EFAULT, PIN_WITH(fd, buffer, address, 0xffff888000000000));
    EXPECT(EFAULT, PIN_WITH(fd, buffer, bus_addresses, 0));
    EXPECT(EFAULT, PIN_WITH(fd, buffer, bus_addresses, 0xffff888000000000));

    // The request can be read, but the handle cannot be stored.
    struct buffer holder = buffer_allocate(NVM_MEMORY_HOST, HOST_PAGE);
    *(struct nvm_ioctl_pin*)holder.data = pin_request(&buffer);
    CHECK(mprotect(holder.data, HOST_PAGE, PROT_READ) == 0);
    EXPECT(EFAULT, request(fd, NVM_IOCTL_PIN, holder.data));
    check_nothing_is_pinned();

    EXPECT(0, buffer_pin(fd, &buffer));
    EXPECT(ENOENT, request(fd, NVM_IOCTL_UNPIN, &(uint64_t){0}));
    EXPECT(ENOENT, request(fd, NVM_IOCTL_UNPIN, &(uint64_t){UINT64_MAX}));
    EXPECT(ENOENT, request(fd, NVM_IOCTL_UNPIN, &(uint64_t){buffer.handle + (1ull << 32)}));
    EXPECT(0, buffer_unpin(fd, &buffer));
    EXPECT(ENOENT, buffer_unpin(fd, &buffer));
    check_nothing_is_pinned();
}

void check_bad_arguments(const char* node, char**) {
    int fd = open_node(node);
    struct nvm_ioctl_info info;
    EXPECT(0, request(fd, NVM_IOCTL_INFO, &info));

    EXPECT(ENOTTY, request(fd, _IO(NVM_IOCTL_TYPE, 0x7f), NULL));
    EXPECT(ENOTTY, request(fd, _IOR(NVM_IOCTL_TYPE, _IOC_NR(NVM_IOCTL_INFO), uint32_t), &info));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_INFO, NULL));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_PIN, NULL));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_UNPIN, NULL));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_LEGACY_MAP_HOST, NULL));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_LEGACY_MAP_GPU, NULL));
    EXPECT(EFAULT, request(fd, NVM_IOCTL_LEGACY_UNMAP, NULL));
    check_bad_pins(fd, NVM_MEMORY_HOST);
    check_bad_pins(fd, NVM_MEMORY_GPU);

    EXPECT(0, try_mmap(fd, info.bar0_size, MAP_SHARED, 0));
    EXPECT(EINVAL, try_mmap(fd, info.bar0_size + HOST_PAGE, MAP_SHARED, 0));
    EXPECT(EINVAL, try_mmap(fd, info.bar0_size, MAP_SHARED, HOST_PAGE));
    EXPECT(EINVAL, try_mmap(fd, HOST_PAGE, MAP_SHARED, 1ull << 44));
    EXPECT(EINVAL, try_mmap(fd, HOST_PAGE, MAP_PRIVATE, 0));
}

void check_failed_pins(const char* node, char**) {
    int fd = open_node(node);

    // The hole comes after more pages than the module pins in one step.
    struct buffer host = buffer_allocate(NVM_MEMORY_HOST, 18 * MIB);
    CHECK(mprotect(host.data + 17 * MIB, HOST_PAGE, PROT_NONE) == 0);
    EXPECT(EFAULT, buffer_pin(fd, &host));
    CHECK(mprotect(host.data, host.size, PROT_READ) == 0);
    EXPECT(EFAULT, buffer_pin(fd, &host));

    // Each kind of memory under the other's name, and a range that leaves its allocation.
    struct buffer gpu = buffer_allocate(NVM_MEMORY_GPU, 2 * GPU_PAGE);
    EXPECT(EFAULT, PIN_WITH(fd, gpu, memory, NVM_MEMORY_HOST));
    EXPECT(EFAULT, PIN_WITH(fd, gpu, address, ((uintptr_t)host.data | (GPU_PAGE - 1)) + 1));
    EXPECT(EFAULT, PIN_WITH(fd, gpu, length, 3 * GPU_PAGE));
    check_nothing_is_pinned();
}

// Runs without CAP_IPC_LOCK.
void check_memlock(const char* node, char**) {
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){MIB, MIB}) == 0);
    int fd = open_node(node);
    struct buffer first = buffer_pinned(fd, NVM_MEMORY_HOST, MIB - HOST_PAGE);
    struct buffer second = buffer_allocate(NVM_MEMORY_HOST, 2 * HOST_PAGE);
    EXPECT(EDQUOT, buffer_pin(fd, &second));
    CHECK(bytes_charged() == MIB - HOST_PAGE && host_pages_pinned() == MIB / HOST_PAGE - 1);

    // The last page fits, and GPU memory is not counted.
    buffer_pinned(fd, NVM_MEMORY_HOST, HOST_PAGE);
    buffer_pinned(fd, NVM_MEMORY_GPU, 2 * MIB);
    CHECK(bytes_charged() == MIB);

    EXPECT(0, buffer_unpin(fd, &first));
    EXPECT(0, buffer_pin(fd, &second));
    CHECK(bytes_charged() == 3 * HOST_PAGE);
    close(fd);
    check_nothing_is_pinned();
}

void check_exclusive(const char* node, char**) {
    struct drive drive = drive_open(node, NVM_MEMORY_HOST, 1);
    struct buffer buffer = buffer_pinned(drive.fd, NVM_MEMORY_HOST, GPU_PAGE);
    EXPECT(EBUSY, try_open(node));

    pid_t child = fork();
    if (child == 0) {
        EXPECT(EBUSY, try_open(node));
        EXPECT(EBUSY, try_mmap(drive.fd, HOST_PAGE, MAP_SHARED, 0));
        CHECK(msync((void*)drive.regs, HOST_PAGE, MS_ASYNC) < 0 && errno == ENOMEM);
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    // Neither the refusals nor copy-on-write have come between the holder and its pages.
    drive_round_trip(&drive, &buffer);
    drive_close(&drive);
    EXPECT(0, try_open(node));
}

void check_bad_imports(const char* node, char**) {
    int fd = open_node(node);
    struct buffer buffer = buffer_allocate(NVM_MEMORY_GPU, 2 * GPU_PAGE);
    const struct nvm_ioctl_import good = {
        .length = buffer.size,
        .bus_addresses = (uintptr_t)buffer.bus,
        .fd = export_dma_buf(&buffer),
    };
    struct nvm_ioctl_import import;
#define REFUSED(error, change) \
    import = good;             \
    import.change;             \
    EXPECT(error, request(fd, NVM_IOCTL_IMPORT, &import))
    REFUSED(EBADF, fd = -1);
    REFUSED(EINVAL, fd = fd);
    REFUSED(EINVAL, flags = 1);
    REFUSED(EINVAL, length = 0);
    REFUSED(EINVAL, length = GPU_PAGE);
    REFUSED(EINVAL, length = 3 * GPU_PAGE);
    REFUSED(EINVAL, length = -GPU_PAGE);
    REFUSED(EFAULT, bus_addresses = 8);
#undef REFUSED
    EXPECT(EFAULT, request(fd, NVM_IOCTL_IMPORT, NULL));
    check_nothing_is_pinned();
}
