// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Requests: from the structures of <nvm/ioctl.h> to the calls that do the work. */

#include <linux/overflow.h>
#include <linux/uaccess.h>

#include "libnvm.h"

static int nvm_do_info(struct nvm_file *file, struct nvm_ioctl_info __user *arg)
{
	struct pci_dev *pdev = file->drive->pdev;
	struct nvm_ioctl_info info = {
		.abi_version = NVM_ABI_VERSION,
		.features = nvm_gpu_features() | NVM_FEATURE_LEND,
		.bar0_size = pci_resource_len(pdev, 0),
		.host_page_size = nvm_host_memory.page_size,
		.gpu_page_size = nvm_gpu_memory.page_size,
		.pci_domain = pci_domain_nr(pdev->bus),
		.pci_bus = pdev->bus->number,
		.pci_device = PCI_SLOT(pdev->devfn),
		.pci_function = PCI_FUNC(pdev->devfn),
		.bar0_offset_4k = offset_in_page(pci_resource_start(pdev, 0)) / SZ_4K,
	};

	WRITE_ONCE(file->bar.offset_is_known, true);
	if (IS_ENABLED(CONFIG_DMA_SHARED_BUFFER))
		info.features |= NVM_FEATURE_DMA_BUF;
	if (nvm_dma_translation(pdev))
		info.features |= NVM_FEATURE_IOMMU;
	return copy_to_user(arg, &info, sizeof(info)) ? -EFAULT : 0;
}

/* Gives the user the @handle of a new pin, which may instead be an error. */
static int nvm_put_handle(struct nvm_file *file, long handle, u64 __user *place)
{
	if (handle < 0)
		return handle;
	if (put_user(handle, place)) {
		nvm_pin_release(file, handle);
		return -EFAULT;
	}
	return 0;
}

static int nvm_do_pin(struct nvm_file *file, struct nvm_ioctl_pin __user *arg)
{
	struct nvm_ioctl_pin request;

	if (copy_from_user(&request, arg, sizeof(request)))
		return -EFAULT;
	return nvm_put_handle(file, nvm_pin_create(file, &request, false), &arg->handle);
}

static int nvm_do_import(struct nvm_file *file, struct nvm_ioctl_import __user *arg)
{
	struct nvm_ioctl_import request;

	if (!IS_ENABLED(CONFIG_DMA_SHARED_BUFFER))
		return -ENOTTY;
	if (copy_from_user(&request, arg, sizeof(request)))
		return -EFAULT;
	return nvm_put_handle(file, nvm_pin_import(file, &request), &arg->handle);
}

static int nvm_do_legacy_map(struct nvm_file *file, u32 memory, u64 page_size,
			     struct nvm_ioctl_legacy_map __user *arg)
{
	struct nvm_ioctl_pin request = { .memory = memory };
	struct nvm_ioctl_legacy_map map;
	long handle;

	if (copy_from_user(&map, arg, sizeof(map)))
		return -EFAULT;
	if (check_mul_overflow(map.pages, page_size, &request.length))
		return -EINVAL;
	request.address = round_down(map.address, page_size);
	request.bus_addresses = map.bus_addresses;
	handle = nvm_pin_create(file, &request, true);
	return handle < 0 ? handle : 0;
}

static int nvm_dispatch(struct file *filp, unsigned int request, void __user *arg)
{
	struct nvm_file *file = filp->private_data;
	u64 name;

	switch (request) {
	case NVM_IOCTL_INFO:
		return nvm_do_info(file, arg);
	case NVM_IOCTL_PIN:
		return nvm_do_pin(file, arg);
	case NVM_IOCTL_IMPORT:
		return nvm_do_import(file, arg);
	case NVM_IOCTL_UNPIN:
		return get_user(name, (u64 __user *)arg) ?: nvm_pin_release(file, name);
	case NVM_IOCTL_STOP_DMA:
		return file->lent ? -EPERM : nvm_dma_stop(file->drive);
	case NVM_IOCTL_ALLOW_DMA:
		return file->lent ? -EPERM : nvm_dma_allow(file->drive);
	case NVM_IOCTL_LEND:
		return file->lent ? -EPERM : nvm_file_lend(filp);
	case NVM_IOCTL_RECLAIM:
		if (!file->lent)
			return -EPERM;
		nvm_file_cut_off(file);
		return 0;
	case NVM_IOCTL_LEGACY_MAP_HOST:
		return nvm_do_legacy_map(file, NVM_MEMORY_HOST, PAGE_SIZE, arg);
	case NVM_IOCTL_LEGACY_MAP_GPU:
		return nvm_do_legacy_map(file, NVM_MEMORY_GPU, NVM_GPU_PAGE_SIZE, arg);
	case NVM_IOCTL_LEGACY_UNMAP:
		return get_user(name, (u64 __user *)arg) ?: nvm_pin_release_legacy(file, name);
	default:
		return -ENOTTY;
	}
}

long nvm_ioctl(struct file *filp, unsigned int request, unsigned long arg)
{
	struct nvm_file *file = filp->private_data;
	struct nvm_drive *drive = file->drive;
	int err;

	err = mutex_lock_killable(&drive->lock);
	if (err)
		return err;
	/* Removal and a fatal PCIe error both revoke BAR0, under this lock. */
	if (file->bar.revoked || file->cut_off)
		err = -ENODEV;
	else
		err = nvm_dispatch(filp, request, (void __user *)arg);
	mutex_unlock(&drive->lock);
	return err;
}
