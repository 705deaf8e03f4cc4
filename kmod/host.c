// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Pins of host memory. */

#include <linux/capability.h>
#include <linux/dma-mapping.h>
#include <linux/mm.h>
#include <linux/scatterlist.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "libnvm.h"

/* Pages pinned by one call, which runs with interrupts off while it can. */
#define NVM_PIN_BATCH 4096UL

struct nvm_host_pin {
	struct mm_struct *mm;	/* where the pages are counted */
	struct page **pages;
	struct sg_table table;
};

static int nvm_charge(struct mm_struct *mm, unsigned long pages)
{
	u64 total = atomic64_add_return(pages, &mm->pinned_vm);

	if (total > rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT && !capable(CAP_IPC_LOCK)) {
		atomic64_sub(pages, &mm->pinned_vm);
		return -EDQUOT;
	}
	mmgrab(mm);
	return 0;
}

static void nvm_uncharge(struct mm_struct *mm, unsigned long pages)
{
	atomic64_sub(pages, &mm->pinned_vm);
	mmdrop(mm);
}

static int nvm_pin_pages(const struct nvm_pin *pin, struct page **pages)
{
	unsigned long done = 0;

	while (done < pin->pages) {
		int got = pin_user_pages_fast(pin->address + done * PAGE_SIZE,
					      min(pin->pages - done, NVM_PIN_BATCH),
					      FOLL_WRITE | FOLL_LONGTERM, pages + done);

		if (got <= 0) {
			unpin_user_pages(pages, done);
			return got == -ENOMEM || got == -EINTR ? got : -EFAULT;
		}
		done += got;
		cond_resched();
	}
	return 0;
}

static void nvm_unmap_pages(struct pci_dev *pdev, struct sg_table *table)
{
	dma_unmap_sgtable(&pdev->dev, table, DMA_BIDIRECTIONAL, 0);
	sg_free_table(table);
}

/* The whole range is mapped as one list, which an IOMMU gives one run of addresses. */
static int nvm_map_pages(struct pci_dev *pdev, struct nvm_pin *pin, struct nvm_host_pin *host)
{
	bool direct = !nvm_dma_translation(pdev);
	struct sg_dma_page_iter page;
	u64 *bus = pin->bus;
	int err;

	err = sg_alloc_table_from_pages(&host->table, host->pages, pin->pages, 0,
					pin->pages * PAGE_SIZE, GFP_KERNEL);
	if (err)
		return err;
	if (dma_map_sgtable(&pdev->dev, &host->table, DMA_BIDIRECTIONAL, DMA_ATTR_NO_WARN)) {
		sg_free_table(&host->table);
		return -EADDRNOTAVAIL;
	}

	for_each_sgtable_dma_page(&host->table, &page, 0) {
		*bus = sg_page_iter_dma_address(&page);
		/* The user polls this memory and never syncs, so a copy of it is no use. */
		if (direct && dma_need_sync(&pdev->dev, *bus)) {
			nvm_unmap_pages(pdev, &host->table);
			return -EADDRNOTAVAIL;
		}
		bus++;
	}
	return 0;
}

static int nvm_host_pin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_host_pin *host;
	int err;

	if (pin->pages > totalram_pages())
		return -ENOMEM;

	host = kzalloc(sizeof(*host), GFP_KERNEL_ACCOUNT);
	if (!host)
		return -ENOMEM;
	host->mm = current->mm;
	err = nvm_charge(host->mm, pin->pages);
	if (err)
		goto free;

	host->pages = kvmalloc_array(pin->pages, sizeof(*host->pages),
				     GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	err = host->pages ? nvm_pin_pages(pin, host->pages) : -ENOMEM;
	if (err)
		goto uncharge;
	err = nvm_pin_alloc_bus(pin) ?: nvm_map_pages(pdev, pin, host);
	if (err)
		goto unpin;

	pin->state = host;
	return 0;

unpin:
	unpin_user_pages(host->pages, pin->pages);
uncharge:
	kvfree(host->pages);
	nvm_uncharge(host->mm, pin->pages);
free:
	kfree(host);
	return err;
}

static void nvm_host_unpin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	struct nvm_host_pin *host = pin->state;

	nvm_unmap_pages(pdev, &host->table);
	unpin_user_pages_dirty_lock(host->pages, pin->pages, true);
	kvfree(host->pages);
	nvm_uncharge(host->mm, pin->pages);
	kfree(host);
}

const struct nvm_memory nvm_host_memory = {
	.page_size = PAGE_SIZE,
	.pin = nvm_host_pin,
	.unpin = nvm_host_unpin,
};
