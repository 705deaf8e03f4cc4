// The module's interface, and the memory to use it with. A function that can fail gives an errno.
#pragma once

#include <nvm/ioctl.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

enum { KIB = 1024, MIB = 1024 * KIB, NVME_PAGE = 4 * KIB, GPU_PAGE = 64 * KIB };
#define HOST_PAGE getpagesize()

struct buffer {
    uint8_t* data;
    size_t size;
    uint32_t memory;
    uint64_t handle;
    uint64_t* bus;
};

int try_open(const char* node);
int open_node(const char* node);
int request(int fd, unsigned long number, void* argument);
int try_mmap(int fd, size_t length, int flags, size_t offset);

size_t page_size(uint32_t memory);
struct buffer buffer_allocate(uint32_t memory, size_t size);
struct buffer buffer_pinned(int fd, uint32_t memory, size_t size);
struct nvm_ioctl_pin pin_request(const struct buffer* buffer);
int export_dma_buf(const struct buffer* buffer);
// With BY_DMA_BUF in the environment, GPU memory is pinned as a dma-buf.
int buffer_pin(int fd, struct buffer* buffer);
int buffer_unpin(int fd, const struct buffer* buffer);
void buffer_free(struct buffer* buffer);
uint64_t buffer_bus(const struct buffer* buffer, size_t offset);

// Counts kept by others than the module: the kernel's and the mock's.
long host_pages_pinned(void);
long bytes_charged(void);
long mock_counter(const char* name);
void check_nothing_is_pinned(void);
