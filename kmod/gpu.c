// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Pins of GPU memory, through NVIDIA's nv-p2p calls.
 *
 * Only persistent pins are made. NVIDIA can take the other kind back at any
 * moment, under its own locks, which leaves no time to stop a drive.
 *
 * The calls are looked up for each pin, so the module loads without NVIDIA's
 * driver, and that driver stays loaded for as long as it has a pin.
 */

#include <linux/dma-mapping.h>
#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "libnvm.h"

#include <nv-p2p.h>

#ifndef NVIDIA_P2P_CAP_GET_PAGES_PERSISTENT_API
#error "This nv-p2p.h has no persistent pins: use NVIDIA's driver 535 or later, or NO_GPU=1"
#endif

/* Version 2 appends a field that is not used here, so one build serves both. */
#define NVM_PAGE_TABLE_V1 0x00010002
#define NVM_PAGE_TABLE_V2 0x00020000

struct nvm_nvidia {
	typeof(nvidia_p2p_get_pages_persistent) *get_pages;
	typeof(nvidia_p2p_put_pages_persistent) *put_pages;
	typeof(nvidia_p2p_dma_map_pages) *map_pages;
	typeof(nvidia_p2p_dma_unmap_pages) *unmap_pages;
};

struct nvm_gpu_pin {
	struct nvm_nvidia nvidia;
	struct nvidia_p2p_page_table *table;
	struct nvidia_p2p_dma_mapping *mapping;
	unsigned long remapped;	/* how many of the bus addresses were mapped here */
};

static void nvm_nvidia_put(struct nvm_nvidia *nvidia)
{
	if (nvidia->get_pages)
		symbol_put(nvidia_p2p_get_pages_persistent);
	if (nvidia->put_pages)
		symbol_put(nvidia_p2p_put_pages_persistent);
	if (nvidia->map_pages)
		symbol_put(nvidia_p2p_dma_map_pages);
	if (nvidia->unmap_pages)
		symbol_put(nvidia_p2p_dma_unmap_pages);
}

/* Follow with nvm_nvidia_put(), whatever the result. */
static int nvm_nvidia_get(struct nvm_nvidia *nvidia)
{
	nvidia->map_pages = symbol_get(nvidia_p2p_dma_map_pages);
	if (!nvidia->map_pages)
		return -ENXIO;
	nvidia->unmap_pages = symbol_get(nvidia_p2p_dma_unmap_pages);
	nvidia->get_pages = symbol_get(nvidia_p2p_get_pages_persistent);
	nvidia->put_pages = symbol_get(nvidia_p2p_put_pages_persistent);
	return nvidia->unmap_pages && nvidia->get_pages && nvidia->put_pages ? 0 : -EOPNOTSUPP;
}

u32 nvm_gpu_features(void)
{
	struct nvm_nvidia nvidia = { };
	int err = nvm_nvidia_get(&nvidia);

	nvm_nvidia_put(&nvidia);
	return NVM_FEATURE_GPU | (err ? 0 : NVM_FEATURE_GPU_DRIVER);
}

static int nvm_nvidia_error(struct pci_dev *pdev, const char *action, int err)
{
	if (err == -ENOTSUPP)
		return -EOPNOTSUPP;
	dev_warn_ratelimited(&pdev->dev, "NVIDIA's driver cannot %s: %pe\n", action, ERR_PTR(err));
	return -EIO;
}

static int nvm_unknown_layout(struct pci_dev *pdev, const char *what, u32 version)
{
	dev_warn_ratelimited(&pdev->dev, "cannot use NVIDIA's %s (version %#x)\n", what, version);
	return -EPROTO;
}

static int nvm_get_gpu_pages(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_gpu_pin *gpu)
{
	struct nvidia_p2p_page_table *table;
	int err;

	/* A call that fails can leave a freed table in its result. */
	err = gpu->nvidia.get_pages(pin->address, pin->pages * NVM_GPU_PAGE_SIZE, &table, 0);
	if (err == -EINVAL)
		return -EFAULT;
	if (err == -ENOMEM)
		return -ENOSPC;
	if (err)
		return nvm_nvidia_error(pdev, "pin GPU pages", err);
	gpu->table = table;

	if ((!NVIDIA_P2P_VERSION_COMPATIBLE(table, NVM_PAGE_TABLE_V1) &&
	     !NVIDIA_P2P_VERSION_COMPATIBLE(table, NVM_PAGE_TABLE_V2)) ||
	    table->page_size != NVIDIA_P2P_PAGE_SIZE_64KB || table->entries != pin->pages)
		return nvm_unknown_layout(pdev, "page table", table->version);
	return 0;
}

static int nvm_map_gpu_pages(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_gpu_pin *gpu)
{
	struct nvidia_p2p_dma_mapping *mapping;
	int err;

	err = gpu->nvidia.map_pages(pdev, gpu->table, &mapping);
	if (err == -ENOMEM)
		return err;
	if (err)
		return nvm_nvidia_error(pdev, "map GPU pages for the drive", err);
	gpu->mapping = mapping;

	if (!NVIDIA_P2P_DMA_MAPPING_VERSION_COMPATIBLE(mapping) ||
	    mapping->page_size_type != NVIDIA_P2P_PAGE_SIZE_64KB || mapping->entries != pin->pages)
		return nvm_unknown_layout(pdev, "DMA mapping", mapping->version);
	memcpy(pin->bus, mapping->dma_addresses, pin->pages * sizeof(*pin->bus));
	return 0;
}

/*
 * NVIDIA's driver can return BAR addresses although an IOMMU translates, and
 * then every transfer is dropped. The IOMMU's own tables settle the question.
 */
static bool nvm_reaches_gpu(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_gpu_pin *gpu)
{
	struct iommu_domain *domain = nvm_dma_translation(pdev);
	unsigned long i;

	for (i = 0; domain && i < pin->pages; i++)
		if (iommu_iova_to_phys(domain, pin->bus[i]) !=
		    gpu->table->pages[i]->physical_address)
			return false;
	return true;
}

static int nvm_remap_gpu_pages(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_gpu_pin *gpu)
{
	while (gpu->remapped < pin->pages) {
		phys_addr_t page = gpu->table->pages[gpu->remapped]->physical_address;
		dma_addr_t bus = dma_map_resource(&pdev->dev, page, NVM_GPU_PAGE_SIZE,
						  DMA_BIDIRECTIONAL, 0);

		if (dma_mapping_error(&pdev->dev, bus))
			return -EADDRNOTAVAIL;
		pin->bus[gpu->remapped++] = bus;
		cond_resched();
	}
	return 0;
}

/* Also undoes a pin that got only part of the way. */
static void nvm_gpu_unpin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_gpu_pin *gpu = pin->state;
	unsigned long i;
	int err;

	for (i = 0; i < gpu->remapped; i++) {
		dma_unmap_resource(&pdev->dev, pin->bus[i], NVM_GPU_PAGE_SIZE,
				   DMA_BIDIRECTIONAL, 0);
		cond_resched();
	}
	if (gpu->mapping) {
		err = gpu->nvidia.unmap_pages(pdev, gpu->table, gpu->mapping);
		if (err)
			nvm_nvidia_error(pdev, "unmap GPU pages", err);
	}
	if (gpu->table) {
		err = gpu->nvidia.put_pages(pin->address, gpu->table, 0);
		if (err)
			nvm_nvidia_error(pdev, "release GPU pages", err);
	}
	nvm_nvidia_put(&gpu->nvidia);
	kfree(gpu);
}

/* NVIDIA looks the address up in the calling process. */
static int nvm_gpu_pin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_gpu_pin *gpu;
	int err;

	gpu = kzalloc(sizeof(*gpu), GFP_KERNEL_ACCOUNT);
	if (!gpu)
		return -ENOMEM;
	pin->state = gpu;

	err = nvm_nvidia_get(&gpu->nvidia);
	if (!err)
		err = nvm_get_gpu_pages(pdev, pin, gpu);
	if (!err)
		err = nvm_pin_alloc_bus(pin);
	if (!err)
		err = nvm_map_gpu_pages(pdev, pin, gpu);
	if (!err && !nvm_reaches_gpu(pdev, pin, gpu))
		err = nvm_remap_gpu_pages(pdev, pin, gpu);
	if (err)
		nvm_gpu_unpin(pdev, pin);
	return err;
}

const struct nvm_memory nvm_gpu_memory = {
	.page_size = NVM_GPU_PAGE_SIZE,
	.pin = nvm_gpu_pin,
	.unpin = nvm_gpu_unpin,
};
