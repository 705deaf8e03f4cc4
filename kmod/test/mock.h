/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A mock under NVIDIA's nv-p2p code, in which a BAR of QEMU's ivshmem device is GPU memory. */
#ifndef MOCK_H
#define MOCK_H

#include <linux/ioctl.h>
#include <linux/kref.h>
#include <linux/sizes.h>
#include <linux/types.h>

#define MOCK_PAGE_SIZE	SZ_64K
#define MOCK_BAR	2

/* Takes a struct mock_range of the caller's memory, and returns the descriptor of its dma-buf. */
#define MOCK_IOCTL_EXPORT _IOW('m', 1, struct mock_range)

struct mock_range {
	u64 address;
	u64 length;
};

struct mock_pin;
struct nv_dma_device;
struct pci_dev;

/**
 * struct mock_allocation - the memory behind one mmap()
 * @ref: held by each mapping and each pin
 * @pages: its length, in GPU pages
 * @physical: where each page lies in the BAR
 */
struct mock_allocation {
	struct kref ref;
	unsigned long pages;
	phys_addr_t physical[];
};

/* memory.c */
extern struct pci_dev *mock_gpu;
struct mock_allocation *mock_allocate(unsigned long pages);
struct mock_allocation *mock_find(u64 address, u64 length, unsigned long *first_page);
void mock_put(struct mock_allocation *allocation);

/* nvidia.c */
struct pci_dev *mock_pci_of(struct nv_dma_device *peer);
u32 mock_map_page(struct nv_dma_device *peer, u64 *address);
int mock_export(const struct mock_range *range);

/* rm.c */
bool mock_refuses_pins(void);
struct mock_pin *mock_pin(struct mock_allocation *allocation, unsigned long first, u32 pages,
			  u64 *physical, void *table);
bool mock_unpin(struct mock_pin *handle, void *table);
bool mock_admit_peer(struct nv_dma_device *peer, u64 first_address);

/* os.c */
extern void *nvidia_p2p_page_t_cache;
extern void *nvidia_stack_t_cache;
int mock_os_init(void);
void mock_os_exit(void);

#endif /* MOCK_H */
