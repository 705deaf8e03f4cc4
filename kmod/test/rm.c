// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * The mock's resource manager (RM), which NVIDIA's nv-p2p.c calls to find and pin GPU memory.
 * It warns where NVIDIA's would corrupt memory, since a warning fails a test.
 */

#include <linux/list.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>

#include <os-interface.h>
#include <nv.h>
#include <nv-proto.h>
#include <nv-p2p.h>

#include "mock.h"

static unsigned long bar_limit;
module_param(bar_limit, ulong, 0644);
MODULE_PARM_DESC(bar_limit, "Most bytes that can be pinned at once; 0 for no limit");

static bool refuse_pin;
module_param(refuse_pin, bool, 0644);
MODULE_PARM_DESC(refuse_pin, "Play a GPU whose memory cannot be pinned, by nv-p2p or as a dma-buf");

static bool refuse_nv_p2p;
module_param(refuse_nv_p2p, bool, 0644);
MODULE_PARM_DESC(refuse_nv_p2p, "Play a GPU whose memory can be pinned only as a dma-buf");

static bool refuse_peer;
module_param(refuse_peer, bool, 0644);
MODULE_PARM_DESC(refuse_peer, "Pin, but refuse to map for any device");

static bool misroute;
module_param(misroute, bool, 0644);
MODULE_PARM_DESC(misroute, "Play a route that loses transfers: pin other, zeroed pages");

static unsigned int pins;
module_param(pins, uint, 0444);
MODULE_PARM_DESC(pins, "Counter: live pins");

static unsigned int live_unpins;
module_param(live_unpins, uint, 0444);
MODULE_PARM_DESC(live_unpins, "Counter: pins released while their device was a bus master");

/**
 * struct mock_pin - pinned GPU pages
 * @link: in pin_list
 * @allocation: the memory that it keeps
 * @table: the page table that nv-p2p.c made for it, if it is no dma-buf's
 * @first: the address of its first page
 * @bytes: its length
 * @peer: the device that it was mapped for, if any
 */
struct mock_pin {
	struct list_head link;
	struct mock_allocation *allocation;
	void *table;
	phys_addr_t first;
	u64 bytes;
	struct pci_dev *peer;
};

/* Guards the list, the pins in it, and the counters. */
static DEFINE_MUTEX(pin_lock);
static LIST_HEAD(pin_list);
static u64 pinned_bytes;

/* A bool, in NVIDIA's spelling. */
u8 rm_is_altstack_in_use(void)
{
	return false;
}

/* Each pin holds the GPU. Here it holds the module, so an unpaired call shows in its refcnt. */
int nvidia_dev_get_uuid(const u8 *uuid, nvidia_stack_t *stack)
{
	__module_get(THIS_MODULE);
	return 0;
}

void nvidia_dev_put_uuid(const u8 *uuid, nvidia_stack_t *stack)
{
	module_put(THIS_MODULE);
}

NV_STATUS rm_p2p_get_gpu_info(nvidia_stack_t *stack, u64 address, u64 bytes, u8 **uuid, void **gpu)
{
	NV_STATUS status;

	if (!bytes || !IS_ALIGNED(address | bytes, MOCK_PAGE_SIZE))
		return NV_ERR_INVALID_ARGUMENT;
	status = os_alloc_mem((void **)uuid, NVIDIA_P2P_GPU_UUID_LEN);
	if (status == NV_OK)
		memset(*uuid, 0, NVIDIA_P2P_GPU_UUID_LEN);
	*gpu = mock_gpu;
	return status;
}

static bool mock_add_pin(struct mock_pin *pin)
{
	unsigned long limit = READ_ONCE(bar_limit);
	bool fits;

	mutex_lock(&pin_lock);
	fits = !limit || pinned_bytes + pin->bytes <= limit;
	if (fits) {
		list_add(&pin->link, &pin_list);
		pinned_bytes += pin->bytes;
		pins++;
	}
	mutex_unlock(&pin_lock);
	return fits;
}

bool mock_refuses_pins(void)
{
	return READ_ONCE(refuse_pin);
}

/* Pins @pages of @allocation from page @first, and lists them. It fails if the BAR is full. */
struct mock_pin *mock_pin(struct mock_allocation *allocation, unsigned long first, u32 pages,
			  u64 *physical, void *table)
{
	struct mock_pin *pin;

	if (READ_ONCE(misroute)) {
		allocation = mock_allocate(pages);
		if (!allocation)
			return NULL;
		first = 0;
	} else {
		kref_get(&allocation->ref);
	}
	memcpy(physical, &allocation->physical[first], pages * sizeof(*physical));

	pin = kmalloc(sizeof(*pin), GFP_KERNEL);
	if (pin)
		*pin = (struct mock_pin) {
			.allocation = allocation,
			.table = table,
			.first = physical[0],
			.bytes = (u64)pages * MOCK_PAGE_SIZE,
		};
	if (pin && mock_add_pin(pin))
		return pin;
	kfree(pin);
	mock_put(allocation);
	return NULL;
}

NV_STATUS rm_p2p_get_pages_persistent(nvidia_stack_t *stack, u64 address, u64 bytes, void **handle,
				      u64 *physical, u32 *entries, void *table, void *gpu)
{
	struct mock_allocation *allocation;
	unsigned long first;

	if (mock_refuses_pins() || READ_ONCE(refuse_nv_p2p))
		return NV_ERR_NOT_SUPPORTED;
	allocation = mock_find(address, bytes, &first);
	if (!allocation)
		return NV_ERR_OBJECT_NOT_FOUND;
	*entries = bytes / MOCK_PAGE_SIZE;
	*handle = mock_pin(allocation, first, *entries, physical, table);
	mock_put(allocation);
	return *handle ? NV_OK : NV_ERR_INSUFFICIENT_RESOURCES;
}

static bool mock_is_bus_master(struct pci_dev *pdev)
{
	u16 command;

	pci_read_config_word(pdev, PCI_COMMAND, &command);
	return command != U16_MAX && (command & PCI_COMMAND_MASTER);
}

bool mock_unpin(struct mock_pin *handle, void *table)
{
	struct mock_pin *pin, *found = NULL;

	mutex_lock(&pin_lock);
	list_for_each_entry(pin, &pin_list, link)
		if (pin == handle && pin->table == table)
			found = pin;
	if (found) {
		list_del(&found->link);
		pinned_bytes -= found->bytes;
		pins--;
		live_unpins += found->peer && mock_is_bus_master(found->peer);
	}
	mutex_unlock(&pin_lock);
	if (WARN(!found, "not a live pin\n"))
		return false;

	mock_put(found->allocation);
	kfree(found);
	return true;
}

NV_STATUS rm_p2p_put_pages_persistent(nvidia_stack_t *stack, void *handle, void *table)
{
	return mock_unpin(handle, table) ? NV_OK : NV_ERR_OBJECT_NOT_FOUND;
}

/* Records that a pin which starts at @first_address is mapped for @peer, if that is allowed. */
bool mock_admit_peer(struct nv_dma_device *peer, u64 first_address)
{
	struct mock_pin *pin;

	if (READ_ONCE(refuse_peer))
		return false;
	mutex_lock(&pin_lock);
	list_for_each_entry(pin, &pin_list, link)
		if (pin->first == first_address && !pin->peer)
			pin->peer = mock_pci_of(peer);
	mutex_unlock(&pin_lock);
	return true;
}

NV_STATUS rm_p2p_dma_map_pages(nvidia_stack_t *stack, nv_dma_device_t *peer, u8 *uuid,
			       u64 page_size, u32 pages, u64 *addresses, void **private)
{
	NV_STATUS status;
	u32 i;

	*private = NULL;
	if (!mock_admit_peer(peer, addresses[0]))
		return NV_ERR_NOT_SUPPORTED;

	for (i = 0; i < pages; i++) {
		status = mock_map_page(peer, &addresses[i]);
		if (status == NV_OK)
			continue;
		while (i--)
			nv_dma_unmap_peer(peer, page_size / PAGE_SIZE, addresses[i]);
		return status;
	}
	return NV_OK;
}
