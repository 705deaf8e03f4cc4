// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * The mock's nv-p2p calls. They refuse what NVIDIA's refuse, and warn
 * where NVIDIA's would corrupt memory, since a warning fails a test.
 */

#include <linux/dma-mapping.h>
#include <linux/list.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>

#include "mock.h"

#include <nv-p2p.h>

static unsigned long bar_limit;
module_param(bar_limit, ulong, 0644);
MODULE_PARM_DESC(bar_limit, "Most bytes that can be pinned at once; 0 for no limit");

static bool untranslated;
module_param(untranslated, bool, 0644);
MODULE_PARM_DESC(untranslated, "Return BAR addresses, even if an IOMMU translates");

static unsigned int table_version = NVIDIA_P2P_PAGE_TABLE_VERSION;
module_param(table_version, uint, 0644);
MODULE_PARM_DESC(table_version, "Version to write in page tables, such as 0x20000");

static bool refuse_pin;
module_param(refuse_pin, bool, 0644);
MODULE_PARM_DESC(refuse_pin, "Play a GPU without persistent pins");

static bool refuse_peer;
module_param(refuse_peer, bool, 0644);
MODULE_PARM_DESC(refuse_peer, "Pin, but refuse to map for any device");

static bool misroute;
module_param(misroute, bool, 0644);
MODULE_PARM_DESC(misroute, "Play a route that loses transfers: pin other, zeroed pages");

static unsigned int pins;
module_param(pins, uint, 0444);
MODULE_PARM_DESC(pins, "Counter: live pins");

static unsigned int live_unmaps;
module_param(live_unmaps, uint, 0444);
MODULE_PARM_DESC(live_unmaps, "Counter: mappings removed while their device was a bus master");

struct mock_pin {
	struct list_head link;
	struct list_head mappings;
	struct mock_allocation *allocation;
	u64 address;
	u8 uuid[NVIDIA_P2P_GPU_UUID_LEN];
	struct nvidia_p2p_page_table table;
	struct nvidia_p2p_page pages[];
};

struct mock_mapping {
	struct list_head link;
	u32 mapped;	/* how many of the addresses came from the DMA API */
	struct nvidia_p2p_dma_mapping public;
	u64 addresses[];
};

/* Guards the list, each pin's mappings, and the counters. */
static DEFINE_MUTEX(pin_lock);
static LIST_HEAD(pin_list);

static struct mock_pin *mock_pin_of(struct nvidia_p2p_page_table *table)
{
	struct mock_pin *pin;

	list_for_each_entry(pin, &pin_list, link)
		if (&pin->table == table)
			return pin;
	WARN(1, "not a live page table\n");
	return NULL;
}

static void mock_unmap(struct mock_mapping *mapping)
{
	struct pci_dev *peer = mapping->public.pci_dev;
	u16 command;
	u32 i;

	pci_read_config_word(peer, PCI_COMMAND, &command);
	if (command != U16_MAX && (command & PCI_COMMAND_MASTER))
		live_unmaps++;

	for (i = 0; i < mapping->mapped; i++)
		dma_unmap_resource(&peer->dev, mapping->addresses[i], MOCK_PAGE_SIZE,
				   DMA_BIDIRECTIONAL, 0);
	list_del(&mapping->link);
	kvfree(mapping);
}

static int mock_map(struct mock_pin *pin, struct pci_dev *peer,
		    struct nvidia_p2p_dma_mapping **result)
{
	bool translate = !READ_ONCE(untranslated);
	struct mock_mapping *mapping;
	u32 i;

	mapping = kvzalloc(struct_size(mapping, addresses, pin->table.entries), GFP_KERNEL);
	if (!mapping)
		return -ENOMEM;
	mapping->public = (struct nvidia_p2p_dma_mapping) {
		.version = NVIDIA_P2P_DMA_MAPPING_VERSION,
		.page_size_type = NVIDIA_P2P_PAGE_SIZE_64KB,
		.entries = pin->table.entries,
		.dma_addresses = mapping->addresses,
		.pci_dev = peer,
	};
	list_add(&mapping->link, &pin->mappings);

	for (i = 0; i < pin->table.entries; i++) {
		mapping->addresses[i] = pin->pages[i].physical_address;
		if (!translate)
			continue;
		mapping->addresses[i] = dma_map_resource(&peer->dev, mapping->addresses[i],
							 MOCK_PAGE_SIZE, DMA_BIDIRECTIONAL, 0);
		if (dma_mapping_error(&peer->dev, mapping->addresses[i])) {
			mock_unmap(mapping);
			return -EIO;
		}
		mapping->mapped++;
	}
	*result = &mapping->public;
	return 0;
}

int nvidia_p2p_dma_map_pages(struct pci_dev *peer, struct nvidia_p2p_page_table *table,
			     struct nvidia_p2p_dma_mapping **result)
{
	struct mock_pin *pin;
	int err;

	if (!peer || !table || !result)
		return -EINVAL;
	if (READ_ONCE(refuse_peer))
		return -ENOTSUPP;

	mutex_lock(&pin_lock);
	pin = mock_pin_of(table);
	err = pin ? mock_map(pin, peer, result) : -EINVAL;
	mutex_unlock(&pin_lock);
	return err;
}
EXPORT_SYMBOL_GPL(nvidia_p2p_dma_map_pages);

static struct mock_mapping *mock_mapping_of(struct mock_pin *pin, struct pci_dev *peer,
					    struct nvidia_p2p_dma_mapping *public)
{
	struct mock_mapping *mapping;

	list_for_each_entry(mapping, &pin->mappings, link)
		if (&mapping->public == public && public->pci_dev == peer)
			return mapping;
	WARN(1, "not a live mapping of this table for this device\n");
	return NULL;
}

int nvidia_p2p_dma_unmap_pages(struct pci_dev *peer, struct nvidia_p2p_page_table *table,
			       struct nvidia_p2p_dma_mapping *public)
{
	struct mock_mapping *mapping = NULL;
	struct mock_pin *pin;

	if (!peer || !table || !public)
		return -EINVAL;

	mutex_lock(&pin_lock);
	pin = mock_pin_of(table);
	if (pin)
		mapping = mock_mapping_of(pin, peer, public);
	if (mapping)
		mock_unmap(mapping);
	mutex_unlock(&pin_lock);
	return mapping ? 0 : -EINVAL;
}
EXPORT_SYMBOL_GPL(nvidia_p2p_dma_unmap_pages);

#ifndef NO_PERSISTENT
static u64 pinned_bytes;

static struct mock_pin *mock_new_pin(const phys_addr_t *physical, u32 entries)
{
	struct nvidia_p2p_page **pages;
	struct mock_pin *pin;
	u32 i;

	pin = kvzalloc(struct_size(pin, pages, entries), GFP_KERNEL);
	pages = kvcalloc(entries, sizeof(*pages), GFP_KERNEL);
	if (!pin || !pages) {
		kvfree(pin);
		kvfree(pages);
		return NULL;
	}
	for (i = 0; i < entries; i++) {
		pin->pages[i].physical_address = physical[i];
		pages[i] = &pin->pages[i];
	}
	INIT_LIST_HEAD(&pin->mappings);
	pin->table.version = READ_ONCE(table_version);
	pin->table.page_size = NVIDIA_P2P_PAGE_SIZE_64KB;
	pin->table.pages = pages;
	pin->table.entries = entries;
	pin->table.gpu_uuid = pin->uuid;
	return pin;
}

int nvidia_p2p_get_pages_persistent(u64 address, u64 length, struct nvidia_p2p_page_table **result,
				    u32 flags)
{
	unsigned long limit = READ_ONCE(bar_limit);
	struct mock_allocation *allocation;
	struct mock_pin *pin = NULL;
	unsigned long first;

	might_sleep();
	/* After a failure NVIDIA's result can point to freed memory. */
	*result = LIST_POISON1;
	if (flags || !length || !IS_ALIGNED(address | length, MOCK_PAGE_SIZE))
		return -EINVAL;
	if (READ_ONCE(refuse_pin))
		return -ENOTSUPP;
	allocation = mock_find(address, length, &first);
	if (!allocation)
		return -EINVAL;
	if (READ_ONCE(misroute)) {
		mock_put(allocation);
		allocation = mock_allocate(length / MOCK_PAGE_SIZE);
		if (!allocation)
			return -ENOMEM;
		first = 0;
	}

	mutex_lock(&pin_lock);
	if (!limit || pinned_bytes + length <= limit)
		pin = mock_new_pin(&allocation->physical[first], length / MOCK_PAGE_SIZE);
	if (pin) {
		pin->allocation = allocation;
		pin->address = address;
		list_add(&pin->link, &pin_list);
		pinned_bytes += length;
		pins++;
		*result = &pin->table;
	}
	mutex_unlock(&pin_lock);

	if (!pin) {
		mock_put(allocation);
		return -ENOMEM;
	}
	return 0;
}
EXPORT_SYMBOL_GPL(nvidia_p2p_get_pages_persistent);

int nvidia_p2p_put_pages_persistent(u64 address, struct nvidia_p2p_page_table *table, u32 flags)
{
	struct mock_mapping *mapping, *next;
	struct mock_pin *pin;

	if (flags)
		return -EINVAL;
	if (!table)
		return 0;

	mutex_lock(&pin_lock);
	pin = mock_pin_of(table);
	if (!pin || WARN(pin->address != address, "not the address that was pinned\n")) {
		mutex_unlock(&pin_lock);
		return -EINVAL;
	}
	list_for_each_entry_safe(mapping, next, &pin->mappings, link)
		mock_unmap(mapping);
	list_del(&pin->link);
	pinned_bytes -= (u64)table->entries * MOCK_PAGE_SIZE;
	pins--;
	mutex_unlock(&pin_lock);

	mock_put(pin->allocation);
	kvfree(table->pages);
	kvfree(pin);
	return 0;
}
EXPORT_SYMBOL_GPL(nvidia_p2p_put_pages_persistent);
#endif /* NO_PERSISTENT */
