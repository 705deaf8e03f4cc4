// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The memory and the log that NVIDIA's files expect. A leak is a warning when the mock unloads. */

#include <linux/slab.h>

#include <os-interface.h>
#include <nv-p2p.h>

#include "mock.h"

void *nvidia_p2p_page_t_cache;
void *nvidia_stack_t_cache;

static atomic_t allocations;

int mock_os_init(void)
{
	nvidia_p2p_page_t_cache = KMEM_CACHE(nvidia_p2p_page, 0);
	return nvidia_p2p_page_t_cache ? 0 : -ENOMEM;
}

void mock_os_exit(void)
{
	WARN(atomic_read(&allocations), "NVIDIA's code has memory left\n");
	kmem_cache_destroy(nvidia_p2p_page_t_cache);
}

NV_STATUS os_alloc_mem(void **address, u64 bytes)
{
	*address = kvmalloc(bytes, GFP_KERNEL | __GFP_NOWARN);
	if (!*address)
		return NV_ERR_NO_MEMORY;
	atomic_inc(&allocations);
	return NV_OK;
}

void os_free_mem(void *address)
{
	atomic_dec(&allocations);
	kvfree(address);
}

void *os_mem_copy(void *to, const void *from, u32 bytes)
{
	return memcpy(to, from, bytes);
}

void *os_mem_set(void *to, u8 byte, u32 bytes)
{
	return memset(to, byte, bytes);
}

__printf(2, 3) int nv_printf(u32 level, const char *format, ...)
{
	va_list arguments;
	int length;

	va_start(arguments, format);
	length = vprintk(format, arguments);
	va_end(arguments);
	return length;
}
