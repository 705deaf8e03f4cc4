// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * The user's mappings of BAR0.
 *
 * Revoked mappings lead to pages of all ones, which is how a missing device
 * reads. So the process sees a failed controller, and is not killed by SIGBUS.
 */

#include <linux/mm.h>
#include <linux/nvme.h>
#include <linux/sched/mm.h>

#include "compat.h"
#include "libnvm.h"

int nvm_bar_init(struct nvm_bar *bar, struct address_space *mapping)
{
	int i;

	mutex_init(&bar->lock);
	bar->mapping = mapping;
	for (i = 0; i < ARRAY_SIZE(bar->scratch); i++) {
		bar->scratch[i] = alloc_page(GFP_KERNEL_ACCOUNT);
		if (!bar->scratch[i])
			return -ENOMEM;
		memset(page_address(bar->scratch[i]), 0xff, PAGE_SIZE);
	}
	return 0;
}

/* Also cleans up after a failed nvm_bar_init(). */
void nvm_bar_destroy(struct nvm_bar *bar)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(bar->scratch); i++)
		if (bar->scratch[i])
			__free_page(bar->scratch[i]);
	if (bar->mm)
		mmdrop(bar->mm);
}

/* Only revocation empties the page tables. Doorbell writes must not land on CSTS. */
static vm_fault_t nvm_bar_fault(struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	struct nvm_bar *bar = vma->vm_private_data;

	return vmf_insert_pfn_prot(vma, vmf->address, page_to_pfn(bar->scratch[vmf->pgoff != 0]),
				   vm_get_page_prot(vma->vm_flags));
}

static const struct vm_operations_struct nvm_bar_vm_operations = {
	.fault = nvm_bar_fault,
};

static int nvm_bar_map(struct nvm_file *file, struct vm_area_struct *vma)
{
	struct nvm_bar *bar = &file->bar;
	struct pci_dev *pdev = file->drive->pdev;

	if (bar->revoked)
		return -ENODEV;
	if (bar->mm && bar->mm != vma->vm_mm)
		return -EBUSY;
	/* A program that has not asked where BAR0 starts takes it to start the page. */
	if (!PAGE_ALIGNED(pci_resource_start(pdev, 0)) && !READ_ONCE(bar->offset_is_known))
		return -EINVAL;
	/*
	 * Only the holder may reset the controller. That can be enforced only where
	 * the doorbells have a page of their own.
	 */
	if (file->lent && !vma->vm_pgoff && PAGE_SIZE <= NVME_REG_DBS) {
		if (vma->vm_flags & VM_WRITE)
			return -EPERM;
		vm_flags_clear(vma, VM_MAYWRITE);
	}
	if (!bar->mm) {
		mmgrab(vma->vm_mm);
		bar->mm = vma->vm_mm;
	}

	vm_flags_set(vma, VM_DONTCOPY);
	vma->vm_ops = &nvm_bar_vm_operations;
	vma->vm_private_data = bar;
	vma->vm_page_prot = pgprot_noncached(vma->vm_page_prot);
	/* Checks the range, and fills the page tables, which CUDA reads without faulting. */
	return vm_iomap_memory(vma, pci_resource_start(pdev, 0), pci_resource_len(pdev, 0));
}

int nvm_bar_mmap(struct file *filp, struct vm_area_struct *vma)
{
	struct nvm_file *file = filp->private_data;
	int err;

	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;

	mutex_lock(&file->bar.lock);
	err = nvm_bar_map(file, vma);
	mutex_unlock(&file->bar.lock);
	return err;
}

void nvm_bar_revoke(struct nvm_bar *bar)
{
	mutex_lock(&bar->lock);
	bar->revoked = true;
	mutex_unlock(&bar->lock);

	if (!bar->mm || !mmget_not_zero(bar->mm))
		return;
	/*
	 * An mmap() or mremap() in progress has page tables that the address_space
	 * does not list yet. Both hold the mmap lock until it does.
	 */
	mmap_write_lock(bar->mm);
	unmap_mapping_range(bar->mapping, 0, 0, 1);
	mmap_write_unlock(bar->mm);
	mmput(bar->mm);
}
