// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The part of the mock's resource manager that NVIDIA's nv-dmabuf.c calls. */

#include <linux/slab.h>
#include <linux/xarray.h>

#include <os-interface.h>
#include <nv.h>
#include <nv-proto.h>

#include "mock.h"

/**
 * struct mock_export - the memory of one dma-buf
 * @allocation: the allocation that it keeps
 * @first: its first page in that
 * @pin: its pin, while it is mapped for any device
 */
struct mock_export {
	struct mock_allocation *allocation;
	unsigned long first;
	struct mock_pin *pin;
};

/* By their handles, of which none is 0. */
static DEFINE_XARRAY_ALLOC1(exports);

int nvidia_dev_get(u32 gpu, nvidia_stack_t *stack)
{
	return mock_refuses_pins() ? -ENODEV : 0;
}

NV_STATUS rm_dma_buf_dup_mem_handle(nvidia_stack_t *stack, nv_state_t *gpu, u32 source, u32 client,
				    u32 device, u32 subdevice, void *mig, u32 memory, u64 address,
				    u64 bytes, u32 *handle, void **info)
{
	struct mock_export *export = kzalloc(sizeof(*export), GFP_KERNEL);

	if (!export)
		return NV_ERR_NO_MEMORY;
	if (IS_ALIGNED(address | bytes, MOCK_PAGE_SIZE))
		export->allocation = mock_find(address, bytes, &export->first);
	if (export->allocation && !xa_alloc(&exports, handle, export, xa_limit_32b, GFP_KERNEL))
		return NV_OK;
	if (export->allocation)
		mock_put(export->allocation);
	kfree(export);
	return NV_ERR_OBJECT_NOT_FOUND;
}

void rm_dma_buf_undup_mem_handle(nvidia_stack_t *stack, nv_state_t *gpu, u32 client, u32 handle)
{
	struct mock_export *export = xa_erase(&exports, handle);

	WARN(export->pin, "a dma-buf was released while it was mapped\n");
	mock_put(export->allocation);
	kfree(export);
}

NV_STATUS rm_dma_buf_map_mem_handle(nvidia_stack_t *stack, nv_state_t *gpu, u32 client, u32 handle,
				    u64 address, u64 bytes, void *info,
				    nv_phys_addr_range_t **ranges, u32 *count)
{
	struct mock_export *export = xa_load(&exports, handle);
	u32 pages = bytes / MOCK_PAGE_SIZE, i;
	u64 *physical = kvcalloc(pages, sizeof(*physical), GFP_KERNEL);

	*ranges = kvcalloc(pages, sizeof(**ranges), GFP_KERNEL);
	if (physical && *ranges)
		export->pin = mock_pin(export->allocation, export->first, pages, physical, NULL);
	for (i = 0; export->pin && i < pages; i++)
		(*ranges)[i] = (nv_phys_addr_range_t) { physical[i], MOCK_PAGE_SIZE };
	kvfree(physical);
	*count = pages;
	if (export->pin)
		return NV_OK;
	kvfree(*ranges);
	return NV_ERR_INSUFFICIENT_RESOURCES;
}

void rm_dma_buf_unmap_mem_handle(nvidia_stack_t *stack, nv_state_t *gpu, u32 client, u32 handle,
				 u64 bytes, nv_phys_addr_range_t **ranges, u32 count)
{
	struct mock_export *export = xa_load(&exports, handle);

	mock_unpin(export->pin, NULL);
	export->pin = NULL;
	kvfree(*ranges);
}
