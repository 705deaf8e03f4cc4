// What a lent file may do, and when it is cut off.
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "module.h"
#include "scenarios.h"

static int lend(int holder) {
    int lent = ioctl(holder, NVM_IOCTL_LEND);
    CHECK(lent >= 0);
    return lent;
}

static int ask(int fd) { return request(fd, NVM_IOCTL_INFO, &(struct nvm_ioctl_info){0}); }

void check_lending(const char* node, char** arguments) {
    (void)arguments;
    int holder = open_node(node), first = lend(holder), second = lend(holder);
    EXPECT(EPERM, request(first, NVM_IOCTL_LEND, NULL));
    EXPECT(EPERM, request(first, NVM_IOCTL_STOP_DMA, NULL));
    EXPECT(EPERM, request(first, NVM_IOCTL_ALLOW_DMA, NULL));
    EXPECT(EPERM, request(holder, NVM_IOCTL_RECLAIM, NULL));
    volatile uint32_t* registers = mmap(NULL, HOST_PAGE, PROT_READ, MAP_SHARED, second, 0);
    CHECK(registers != MAP_FAILED && registers[2] != UINT32_MAX);
    if (HOST_PAGE == NVME_PAGE) {
        EXPECT(EPERM, try_mmap(first, HOST_PAGE, MAP_SHARED, 0));
        EXPECT(0, try_mmap(first, HOST_PAGE, MAP_SHARED, HOST_PAGE));
        CHECK(mprotect((void*)registers, HOST_PAGE, PROT_READ | PROT_WRITE) != 0);
    } else {
        // The doorbells are in the page of registers.
        EXPECT(0, try_mmap(first, HOST_PAGE, MAP_SHARED, 0));
    }

    // A file's pins are its own, and one that was reclaimed goes without a trace.
    struct buffer buffer = buffer_pinned(first, NVM_MEMORY_GPU, GPU_PAGE);
    EXPECT(ENOENT, buffer_unpin(second, &buffer));
    EXPECT(0, request(first, NVM_IOCTL_RECLAIM, NULL));
    check_nothing_is_pinned();
    EXPECT(ENODEV, buffer_pin(first, &buffer));
    close(first);
    CHECK(ask(holder) == 0 && ask(second) == 0 && registers[2] != UINT32_MAX);

    // One that closes with pins takes the drive from everyone.
    first = lend(holder);
    EXPECT(0, buffer_pin(first, &buffer));
    close(first);
    check_nothing_is_pinned();
    CHECK(ask(holder) == ENODEV && ask(second) == ENODEV && registers[2] == UINT32_MAX);
    close(holder);
    close(second);
    EXPECT(EBUSY, try_open(node));
    munmap((void*)registers, HOST_PAGE);
    close(open_node(node));
}
