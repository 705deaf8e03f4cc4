/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A stand-in for NVIDIA's driver, in which a BAR of QEMU's ivshmem device is the GPU's memory. */
#ifndef STANDIN_H
#define STANDIN_H

#include <linux/kref.h>
#include <linux/sizes.h>
#include <linux/types.h>

#define STANDIN_PAGE_SIZE SZ_64K

/**
 * struct standin_allocation - the memory behind one mmap()
 * @ref: held by each mapping and each pin
 * @pages: its length, in GPU pages
 * @physical: where each page lies in the BAR
 */
struct standin_allocation {
	struct kref ref;
	unsigned long pages;
	phys_addr_t physical[];
};

struct standin_allocation *standin_allocate(unsigned long pages);
struct standin_allocation *standin_find(u64 address, u64 length, unsigned long *first_page);
void standin_put(struct standin_allocation *allocation);

#endif /* STANDIN_H */
