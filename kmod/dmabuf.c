// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Pins of dma-bufs, as which a GPU's driver can export its memory.
 *
 * The attachment is a static one, so the exporter cannot move the memory or take
 * it back. A dynamic one would have to give it up at any moment, which leaves no
 * time to stop a drive.
 */

#include <linux/dma-buf.h>
#include <linux/dma-mapping.h>
#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "compat.h"
#include "libnvm.h"

#if IS_ENABLED(CONFIG_DMA_SHARED_BUFFER)

NVM_IMPORT_NS(DMA_BUF);

/**
 * struct nvm_import - a pinned dma-buf
 * @buffer: the dma-buf
 * @attachment: the drive's to it
 * @table: the exporter's addresses for the drive
 * @remapped: for each segment of @table, the bus address that was mapped here, or 0
 */
struct nvm_import {
	struct dma_buf *buffer;
	struct dma_buf_attachment *attachment;
	struct sg_table *table;
	dma_addr_t *remapped;
};

static int nvm_exporter_error(struct pci_dev *pdev, struct nvm_import *import, const char *action,
			      const void *err)
{
	dev_warn_ratelimited(&pdev->dev, "%s cannot %s its dma-buf: %pe\n",
			     import->buffer->exp_name, action, err);
	return -EREMOTEIO;
}

static int nvm_attach(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_import *import)
{
	struct dma_buf_attachment *attachment;
	struct dma_buf *buffer;
	struct sg_table *table;

	buffer = dma_buf_get((int)pin->address);
	if (IS_ERR(buffer))
		return PTR_ERR(buffer);
	import->buffer = buffer;
	if (!(buffer->file->f_mode & FMODE_WRITE))
		return -EBADF;
	if (buffer->size != pin->pages * PAGE_SIZE)
		return -EINVAL;

	attachment = dma_buf_attach(buffer, &pdev->dev);
	if (IS_ERR(attachment))
		return nvm_exporter_error(pdev, import, "attach the drive to", attachment);
	import->attachment = attachment;

	table = dma_buf_map_attachment_unlocked(attachment, DMA_BIDIRECTIONAL);
	if (IS_ERR(table))
		return nvm_exporter_error(pdev, import, "map", table);
	import->table = table;

	import->remapped = kvcalloc(table->nents, sizeof(*import->remapped), GFP_KERNEL_ACCOUNT);
	return import->remapped ? 0 : -ENOMEM;
}

static bool nvm_is_in_a_bar(struct resource *range)
{
	struct pci_dev *device = NULL;

	for_each_pci_dev(device) {
		if (pci_find_resource(device, range)) {
			pci_dev_put(device);
			return true;
		}
	}
	return false;
}

/*
 * NVIDIA's driver can return BAR addresses although an IOMMU translates, and
 * then every transfer is dropped. Linux gives out no IOVA in a PCI window, so
 * the IOMMU has no mapping of such an address. It gets one here.
 */
static int nvm_remap(struct pci_dev *pdev, struct scatterlist *segment, dma_addr_t *remapped)
{
	struct iommu_domain *domain = nvm_dma_translation(pdev);
	struct resource range = { .flags = IORESOURCE_MEM };
	struct pci_bus_region region = {
		.start = sg_dma_address(segment),
		.end = sg_dma_address(segment) + sg_dma_len(segment) - 1,
	};
	dma_addr_t bus;

	if (!domain || iommu_iova_to_phys(domain, region.start))
		return 0;
	pcibios_bus_to_resource(pdev->bus, &range, &region);
	if (!nvm_is_in_a_bar(&range))
		return -EPROTO;
	bus = dma_map_resource(&pdev->dev, range.start, sg_dma_len(segment), DMA_BIDIRECTIONAL, 0);
	if (dma_mapping_error(&pdev->dev, bus))
		return -EADDRNOTAVAIL;
	*remapped = bus;
	return 0;
}

static int nvm_list_pages(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_import *import)
{
	struct scatterlist *segment;
	unsigned long page = 0;
	unsigned int i;
	int err;

	for_each_sgtable_dma_sg(import->table, segment, i) {
		unsigned long pages = sg_dma_len(segment) / PAGE_SIZE;
		dma_addr_t bus = sg_dma_address(segment);

		if (!pages || !PAGE_ALIGNED(bus | sg_dma_len(segment)) || pages > pin->pages - page)
			return -EPROTO;
		err = nvm_remap(pdev, segment, &import->remapped[i]);
		if (err)
			return err;
		bus = import->remapped[i] ?: bus;
		/* A copy that the kernel bounces would never see the drive's writes. */
		if (sg_page(segment) && dma_need_sync(&pdev->dev, bus))
			return -EADDRNOTAVAIL;
		for (; pages; pages--, bus += PAGE_SIZE)
			pin->bus[page++] = bus;
		cond_resched();
	}
	return page == pin->pages ? 0 : -EPROTO;
}

/* Also undoes an import that got only part of the way. */
static void nvm_dma_buf_unpin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_import *import = pin->state;
	struct scatterlist *segment;
	unsigned int i;

	if (import->remapped) {
		for_each_sgtable_dma_sg(import->table, segment, i) {
			if (import->remapped[i])
				dma_unmap_resource(&pdev->dev, import->remapped[i],
						   sg_dma_len(segment), DMA_BIDIRECTIONAL, 0);
			cond_resched();
		}
	}
	if (import->table)
		dma_buf_unmap_attachment_unlocked(import->attachment, import->table,
						  DMA_BIDIRECTIONAL);
	if (import->attachment)
		dma_buf_detach(import->buffer, import->attachment);
	if (import->buffer)
		dma_buf_put(import->buffer);
	kvfree(import->remapped);
	kfree(import);
}

static int nvm_dma_buf_pin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_import *import;
	int err;

	import = kzalloc(sizeof(*import), GFP_KERNEL_ACCOUNT);
	if (!import)
		return -ENOMEM;
	pin->state = import;

	err = nvm_attach(pdev, pin, import);
	if (!err)
		err = nvm_pin_alloc_bus(pin);
	if (!err)
		err = nvm_list_pages(pdev, pin, import);
	if (err)
		nvm_dma_buf_unpin(pdev, pin);
	return err;
}

const struct nvm_memory nvm_dma_buf_memory = {
	.page_size = PAGE_SIZE,
	.pin = nvm_dma_buf_pin,
	.unpin = nvm_dma_buf_unpin,
};

#else

/* The request is refused before it comes to this. */
const struct nvm_memory nvm_dma_buf_memory;

#endif
