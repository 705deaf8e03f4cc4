// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The pins of an open file, whatever kind of memory they hold. */

#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "libnvm.h"

/* Handles index an xarray and are never reused. */
static_assert(sizeof(unsigned long) == sizeof(u64));

static const struct nvm_memory *nvm_memory_of(const struct nvm_ioctl_pin *request)
{
	switch (request->memory) {
	case NVM_MEMORY_HOST:
		return &nvm_host_memory;
	case NVM_MEMORY_GPU:
		return &nvm_gpu_memory;
	default:
		return NULL;
	}
}

static bool nvm_range_is_valid(u64 address, u64 length, unsigned long page_size)
{
	return length && length <= NVM_PIN_MAX_LENGTH && address <= U64_MAX - length &&
	       IS_ALIGNED(address | length, page_size);
}

/* Called once the pages are pinned, so that a false length costs no memory. */
int nvm_pin_alloc_bus(struct nvm_pin *pin)
{
	pin->bus = kvmalloc_array(pin->pages, sizeof(*pin->bus), GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	return pin->bus ? 0 : -ENOMEM;
}

static void nvm_pin_free(struct nvm_pin *pin)
{
	kvfree(pin->bus);
	kfree(pin);
}

/* Pins what @wanted describes, and copies its bus addresses to the user. */
static long nvm_pin_add(struct nvm_file *file, const struct nvm_pin *wanted, u64 bus_addresses)
{
	const struct nvm_memory *memory = wanted->memory;
	struct pci_dev *pdev = file->drive->pdev;
	struct nvm_pin *pin;
	int err;

	pin = kmemdup(wanted, sizeof(*pin), GFP_KERNEL_ACCOUNT);
	if (!pin)
		return -ENOMEM;

	err = memory->pin(pdev, pin);
	if (err)
		goto free;

	if (copy_to_user(u64_to_user_ptr(bus_addresses), pin->bus,
			 array_size(pin->pages, sizeof(*pin->bus))))
		err = -EFAULT;
	else
		err = xa_insert(&file->pins, ++file->last_handle, pin, GFP_KERNEL_ACCOUNT);
	if (!err)
		return file->last_handle;

	memory->unpin(pdev, pin);
free:
	nvm_pin_free(pin);
	return err;
}

/* Returns the handle, or an error. */
long nvm_pin_create(struct nvm_file *file, const struct nvm_ioctl_pin *request, bool legacy)
{
	struct nvm_pin pin = {
		.memory = nvm_memory_of(request),
		.address = request->address,
		.legacy = legacy,
	};

	if (!pin.memory || request->flags ||
	    !nvm_range_is_valid(request->address, request->length, pin.memory->page_size))
		return -EINVAL;
	pin.pages = request->length / pin.memory->page_size;
	return nvm_pin_add(file, &pin, request->bus_addresses);
}

/* Returns the handle, or an error. */
long nvm_pin_import(struct nvm_file *file, const struct nvm_ioctl_import *request)
{
	struct nvm_pin pin = {
		.memory = &nvm_dma_buf_memory,
		.address = request->fd,
		.pages = request->length / PAGE_SIZE,
	};

	if (request->flags || !nvm_range_is_valid(0, request->length, PAGE_SIZE))
		return -EINVAL;
	return nvm_pin_add(file, &pin, request->bus_addresses);
}

static void nvm_pin_remove(struct nvm_file *file, unsigned long handle)
{
	struct nvm_pin *pin = xa_erase(&file->pins, handle);

	pin->memory->unpin(file->drive->pdev, pin);
	nvm_pin_free(pin);
}

int nvm_pin_release(struct nvm_file *file, unsigned long handle)
{
	struct nvm_pin *pin = xa_load(&file->pins, handle);

	if (!pin || pin->legacy)
		return -ENOENT;
	nvm_pin_remove(file, handle);
	return 0;
}

/* Releases the oldest legacy pin whose first page holds @address. */
int nvm_pin_release_legacy(struct nvm_file *file, u64 address)
{
	unsigned long handle;
	struct nvm_pin *pin;

	xa_for_each(&file->pins, handle, pin) {
		if (pin->legacy && pin->address == round_down(address, pin->memory->page_size)) {
			nvm_pin_remove(file, handle);
			return 0;
		}
	}
	return -EINVAL;
}

void nvm_pin_release_all(struct nvm_file *file)
{
	unsigned long handle;
	struct nvm_pin *pin;

	xa_for_each(&file->pins, handle, pin) {
		nvm_pin_remove(file, handle);
		cond_resched();
	}
}
