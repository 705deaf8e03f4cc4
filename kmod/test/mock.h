/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A mock of NVIDIA's driver, in which a BAR of QEMU's ivshmem device is the GPU's memory. */
#ifndef MOCK_H
#define MOCK_H

#include <linux/kref.h>
#include <linux/sizes.h>
#include <linux/types.h>

#define MOCK_PAGE_SIZE SZ_64K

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

struct mock_allocation *mock_allocate(unsigned long pages);
struct mock_allocation *mock_find(u64 address, u64 length, unsigned long *first_page);
void mock_put(struct mock_allocation *allocation);

#endif /* MOCK_H */
