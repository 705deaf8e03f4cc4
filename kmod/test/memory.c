// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The mock's GPU memory: each mmap() of /dev/nv-p2p-mock is one allocation. */

#include <linux/bitmap.h>
#include <linux/io.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "../compat.h"
#include "mock.h"

#define IVSHMEM_DEVICE_ID	0x1110

/* Odd, so that stepping by it visits every page of a BAR, whose size is a power of two. */
#define MOCK_STRIDE		37

struct pci_dev *mock_gpu;

static DEFINE_MUTEX(pool_lock);
static struct {
	phys_addr_t start;
	void *memory;
	unsigned long pages;
	unsigned long *used;
	unsigned long cursor;
} pool;

static phys_addr_t mock_take_page(void)
{
	do {
		pool.cursor = (pool.cursor + MOCK_STRIDE) % pool.pages;
	} while (__test_and_set_bit(pool.cursor, pool.used));

	memset(pool.memory + pool.cursor * MOCK_PAGE_SIZE, 0, MOCK_PAGE_SIZE);
	return pool.start + pool.cursor * MOCK_PAGE_SIZE;
}

struct mock_allocation *mock_allocate(unsigned long pages)
{
	struct mock_allocation *allocation = NULL;
	unsigned long i;

	mutex_lock(&pool_lock);
	if (pages <= pool.pages - bitmap_weight(pool.used, pool.pages))
		allocation = kvzalloc(struct_size(allocation, physical, pages), GFP_KERNEL);
	if (allocation) {
		kref_init(&allocation->ref);
		allocation->pages = pages;
		for (i = 0; i < pages; i++) {
			allocation->physical[i] = mock_take_page();
			cond_resched();
		}
	}
	mutex_unlock(&pool_lock);
	return allocation;
}

static void mock_free(struct kref *ref)
{
	struct mock_allocation *allocation = container_of(ref, struct mock_allocation, ref);
	unsigned long i;

	mutex_lock(&pool_lock);
	for (i = 0; i < allocation->pages; i++)
		__clear_bit((allocation->physical[i] - pool.start) / MOCK_PAGE_SIZE, pool.used);
	mutex_unlock(&pool_lock);
	kvfree(allocation);
}

void mock_put(struct mock_allocation *allocation)
{
	kref_put(&allocation->ref, mock_free);
}

static void mock_vm_open(struct vm_area_struct *vma)
{
	struct mock_allocation *allocation = vma->vm_private_data;

	kref_get(&allocation->ref);
}

static void mock_vm_close(struct vm_area_struct *vma)
{
	mock_put(vma->vm_private_data);
}

static vm_fault_t mock_vm_fault(struct vm_fault *vmf)
{
	struct mock_allocation *allocation = vmf->vma->vm_private_data;
	unsigned long offset = vmf->pgoff << PAGE_SHIFT;
	phys_addr_t page = allocation->physical[offset / MOCK_PAGE_SIZE];

	return vmf_insert_pfn(vmf->vma, vmf->address, PHYS_PFN(page + offset % MOCK_PAGE_SIZE));
}

static const struct vm_operations_struct mock_vm_operations = {
	.open = mock_vm_open,
	.close = mock_vm_close,
	.fault = mock_vm_fault,
};

/* Takes a reference to the calling process's allocation that holds the whole range, if any. */
struct mock_allocation *mock_find(u64 address, u64 length, unsigned long *first_page)
{
	struct mock_allocation *allocation = NULL;
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;

	if (!mm)
		return NULL;
	mmap_read_lock(mm);
	vma = vma_lookup(mm, address);
	if (vma && vma->vm_ops == &mock_vm_operations && length <= vma->vm_end - address) {
		allocation = vma->vm_private_data;
		kref_get(&allocation->ref);
		*first_page = (address - vma->vm_start + (vma->vm_pgoff << PAGE_SHIFT)) /
			      MOCK_PAGE_SIZE;
	}
	mmap_read_unlock(mm);
	return allocation;
}

static unsigned long mock_place(struct file *filp, unsigned long address, unsigned long length,
				unsigned long pgoff, unsigned long flags)
{
	if (flags & MAP_FIXED)
		return address;
	/* Of the searches that modules may call, this one is the same in every kernel. */
	address = thp_get_unmapped_area(filp, 0, length + MOCK_PAGE_SIZE, 0, flags);
	return IS_ERR_VALUE(address) ? address : ALIGN(address, MOCK_PAGE_SIZE);
}

static int mock_mmap(struct file *filp, struct vm_area_struct *vma)
{
	if (!(vma->vm_flags & VM_SHARED) || vma->vm_pgoff ||
	    !IS_ALIGNED(vma->vm_start, MOCK_PAGE_SIZE))
		return -EINVAL;

	vma->vm_private_data =
		mock_allocate(DIV_ROUND_UP(vma->vm_end - vma->vm_start, MOCK_PAGE_SIZE));
	if (!vma->vm_private_data)
		return -ENOMEM;
	vma->vm_ops = &mock_vm_operations;
	vm_flags_set(vma, VM_IO | VM_PFNMAP | VM_DONTCOPY | VM_DONTEXPAND | VM_DONTDUMP);
	return 0;
}

static long mock_ioctl(struct file *filp, unsigned int request, unsigned long arg)
{
	struct mock_range range;

	if (request != MOCK_IOCTL_EXPORT)
		return -ENOTTY;
	if (copy_from_user(&range, (void __user *)arg, sizeof(range)))
		return -EFAULT;
	return mock_export(&range);
}

static const struct file_operations mock_file_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = mock_ioctl,
	.get_unmapped_area = mock_place,
	.mmap = mock_mmap,
};

static struct miscdevice mock_node = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "nv-p2p-mock",
	.fops = &mock_file_operations,
	.mode = 0666,
};

static int mock_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	resource_size_t size = pci_resource_len(pdev, MOCK_BAR);
	int err;

	if (pool.pages || size < SZ_1M)
		return -ENODEV;
	err = pcim_enable_device(pdev);
	if (err)
		return err;

	pool.start = pci_resource_start(pdev, MOCK_BAR);
	/* The BAR is the host's RAM, so caching is safe and atomics work. */
	pool.memory = devm_memremap(&pdev->dev, pool.start, size, MEMREMAP_WB);
	if (IS_ERR(pool.memory))
		return PTR_ERR(pool.memory);
	pool.used = devm_bitmap_zalloc(&pdev->dev, size / MOCK_PAGE_SIZE, GFP_KERNEL);
	if (!pool.used)
		return -ENOMEM;
	pool.pages = size / MOCK_PAGE_SIZE;
	/* nv_dma_map_peer() refuses a BAR's last page. */
	__set_bit(pool.pages - 1, pool.used);

	err = mock_os_init();
	if (err)
		return err;
	mock_gpu = pdev;
	mock_node.parent = &pdev->dev;
	err = misc_register(&mock_node);
	if (err)
		mock_os_exit();
	return err;
}

static void mock_remove(struct pci_dev *pdev)
{
	misc_deregister(&mock_node);
	mock_os_exit();
	WARN(!bitmap_empty(pool.used, pool.pages - 1), "GPU memory is still pinned\n");
}

static const struct pci_device_id mock_ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_REDHAT_QUMRANET, IVSHMEM_DEVICE_ID) },
	{ }
};

static struct pci_driver mock_driver = {
	.name = KBUILD_MODNAME,
	.id_table = mock_ids,
	.probe = mock_probe,
	.remove = mock_remove,
	.driver.suppress_bind_attrs = true,
};
module_pci_driver(mock_driver);

MODULE_DESCRIPTION("NVIDIA's nv-p2p calls and dma-buf exporter over a mock GPU, for test guests");
NVM_IMPORT_NS(DMA_BUF);
MODULE_LICENSE("Dual BSD/GPL");
