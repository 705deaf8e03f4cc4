/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Differences between kernels. compat.mk finds them by looking, since vendors backport. */
#ifndef LIBNVM_COMPAT_H
#define LIBNVM_COMPAT_H

#include <linux/mm.h>
#include <linux/pci.h>

#ifndef HAVE_VM_FLAGS_SET
static inline void vm_flags_set(struct vm_area_struct *vma, vm_flags_t flags)
{
	vma->vm_flags |= flags;
}

static inline void vm_flags_clear(struct vm_area_struct *vma, vm_flags_t flags)
{
	vma->vm_flags &= ~flags;
}
#endif

/* Whether the PCI core matches a device only if its driver_override names the driver. */
#ifdef HAVE_OVERRIDE_ONLY
#define NVM_OVERRIDE_ONLY .override_only = 1
#else
#define NVM_OVERRIDE_ONLY
#endif

/* For a device that is being probed. One that names another driver never gets that far. */
static inline bool nvm_is_overridden(struct pci_dev *pdev)
{
#ifdef HAVE_OVERRIDE_ONLY
	return true;
#else
	return pdev->driver_override;
#endif
}

#ifndef HAVE_PCIE_RESET_FLR
static inline int pcie_reset_flr(struct pci_dev *pdev, bool probe)
{
	return pcie_has_flr(pdev) ? pcie_flr(pdev) : -ENOTTY;
}
#endif

/* Before the lock became the caller's, the plain calls took it. */
#ifndef HAVE_DMA_BUF_UNLOCKED
#define dma_buf_map_attachment_unlocked dma_buf_map_attachment
#define dma_buf_unmap_attachment_unlocked dma_buf_unmap_attachment
#endif

#ifdef HAVE_NAMESPACE_STRING
#define NVM_IMPORT_NS(name) MODULE_IMPORT_NS(#name)
#else
#define NVM_IMPORT_NS(name) MODULE_IMPORT_NS(name)
#endif

#endif /* LIBNVM_COMPAT_H */
