// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Binding: which drives the module takes, and how it lets them go. */

#include <linux/dma-mapping.h>
#include <linux/idr.h>
#include <linux/module.h>
#include <linux/nvme.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "compat.h"
#include "libnvm.h"

static unsigned int num_ctrls = 64;
module_param(num_ctrls, uint, 0444);
MODULE_PARM_DESC(num_ctrls, "Most drives that can be bound at once (default 64)");

static DEFINE_IDA(nvm_indices);

/* No MODULE_DEVICE_TABLE: without an alias, no device makes udev load the module. */
static const struct pci_device_id nvm_ids[] = {
	{ PCI_DEVICE_CLASS(PCI_CLASS_STORAGE_EXPRESS, 0xffffff), NVM_OVERRIDE_ONLY },
	{ }
};

/* Amazon's controllers, which use only 48 bits of an address. */
static const struct pci_device_id nvm_narrow_dma[] = {
	{ PCI_DEVICE(0x1d0f, 0x0061) },
	{ PCI_DEVICE(0x1d0f, 0x0065) },
	{ PCI_DEVICE(0x1d0f, 0x8061) },
	{ PCI_DEVICE(0x1d0f, 0xcd00) },
	{ PCI_DEVICE(0x1d0f, 0xcd01) },
	{ PCI_DEVICE(0x1d0f, 0xcd02) },
	{ }
};

static ssize_t holder_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct nvm_drive *drive = container_of(dev_get_drvdata(dev), struct nvm_drive, node);

	return sysfs_emit(buf, "%d\n", READ_ONCE(drive->holder_pid));
}
static DEVICE_ATTR_RO(holder);

static struct attribute *nvm_node_attrs[] = { &dev_attr_holder.attr, NULL };
ATTRIBUTE_GROUPS(nvm_node);

static void nvm_drive_free(struct kref *ref)
{
	struct nvm_drive *drive = container_of(ref, struct nvm_drive, ref);

	kfree(drive->config);
	kfree(drive);
}

void nvm_drive_put(struct nvm_drive *drive)
{
	kref_put(&drive->ref, nvm_drive_free);
}

/*
 * A host page may be larger than BAR0, and a mapping gives the user all of it.
 * Returns another device that has registers there, with a reference, or NULL.
 */
static struct pci_dev *nvm_find_neighbour(struct pci_dev *pdev)
{
	struct resource pages = {
		.start = round_down(pci_resource_start(pdev, 0), PAGE_SIZE),
		.end = pci_resource_end(pdev, 0) | ~PAGE_MASK,
	};
	struct pci_dev *other = NULL;
	int i;

	for_each_pci_dev(other) {
		for (i = 0; other != pdev && i <= PCI_ROM_RESOURCE; i++) {
			struct resource *bar = &other->resource[i];

			if (bar->parent && resource_type(bar) == IORESOURCE_MEM &&
			    resource_overlaps(bar, &pages))
				return other;
		}
	}
	return NULL;
}

static int nvm_check_bar(struct pci_dev *pdev)
{
	struct pci_dev *neighbour;

	if (!(pci_resource_flags(pdev, 0) & IORESOURCE_MEM) ||
	    pci_resource_len(pdev, 0) <= NVME_REG_DBS)
		return dev_err_probe(&pdev->dev, -ENODEV, "BAR0 cannot be mapped: %pR\n",
				     &pdev->resource[0]);

	neighbour = nvm_find_neighbour(pdev);
	if (!neighbour)
		return 0;
	dev_err(&pdev->dev, "BAR0 shares a page with %s; boot with pci=resource_alignment=%s\n",
		pci_name(neighbour), pci_name(pdev));
	pci_dev_put(neighbour);
	return -ENODEV;
}

/* What this takes from the PCI core is given back by the driver core, on failure or unbind. */
static int nvm_claim_function(struct nvm_drive *drive)
{
	struct pci_dev *pdev = drive->pdev;
	u64 mask = pci_match_id(nvm_narrow_dma, pdev) ? DMA_BIT_MASK(48) : DMA_BIT_MASK(64);
	int err;

	err = nvm_check_bar(pdev) ?: pcim_enable_device(pdev);
	if (err)
		return err;
	err = pcim_iomap_regions(pdev, BIT(0), KBUILD_MODNAME);
	if (err)
		return err;
	drive->regs = pcim_iomap_table(pdev)[0];

	err = dma_set_mask_and_coherent(&pdev->dev, mask);
	if (err)
		return err;
	/* With no limits on segments, an IOMMU maps a list without gaps. */
	dma_set_max_seg_size(&pdev->dev, UINT_MAX);
	dma_set_seg_boundary(&pdev->dev, ULONG_MAX);

	/* Queues are polled, and nothing would acknowledge an interrupt. */
	pci_intx(pdev, 0);
	pci_clear_master(pdev);
	pci_save_state(pdev);
	drive->config = pci_store_saved_state(pdev);
	if (!drive->config)
		return -ENOMEM;

	/* If this fails the drive is marked as stuck, and open() tries again. */
	nvm_dma_stop(drive);
	return 0;
}

static int nvm_add_node(struct nvm_drive *drive)
{
	int err;

	drive->index = ida_alloc(&nvm_indices, GFP_KERNEL);
	if (drive->index < 0)
		return drive->index;

	snprintf(drive->name, sizeof(drive->name), "libnvm%d", drive->index);
	drive->node = (struct miscdevice) {
		.minor = MISC_DYNAMIC_MINOR,
		.name = drive->name,
		.fops = &nvm_file_operations,
		.parent = &drive->pdev->dev,
		.groups = nvm_node_groups,
		.mode = 0600,
	};
	if (drive->index < num_ctrls)
		err = misc_register(&drive->node);
	else
		err = dev_err_probe(&drive->pdev->dev, -ENOSPC,
				    "already holding num_ctrls=%u drives\n", num_ctrls);
	if (err)
		ida_free(&nvm_indices, drive->index);
	return err;
}

static int nvm_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct nvm_drive *drive;
	int err;

	/* Any other id comes from new_id, or from an override on a device that is not NVMe. */
	if (id != &nvm_ids[0] || !nvm_is_overridden(pdev))
		return -ENODEV;

	drive = kzalloc(sizeof(*drive), GFP_KERNEL);
	if (!drive)
		return -ENOMEM;
	kref_init(&drive->ref);
	mutex_init(&drive->lock);
	INIT_LIST_HEAD(&drive->files);
	init_waitqueue_head(&drive->closed);
	drive->pdev = pdev;
	pci_set_drvdata(pdev, drive);

	err = nvm_claim_function(drive);
	if (!err)
		err = nvm_add_node(drive);
	if (err) {
		nvm_drive_put(drive);
		return err;
	}
	pci_info(pdev, "bound as /dev/%s\n", drive->name);
	return 0;
}

/* A drive that has gone needs no close, and a killed process cannot wait for its own. */
static bool nvm_must_wait(struct nvm_drive *drive)
{
	pid_t holder = READ_ONCE(drive->holder_pid);

	if (list_empty(&drive->files) || !pci_device_is_present(drive->pdev))
		return false;
	return holder != task_tgid_nr(current) || !fatal_signal_pending(current);
}

/*
 * A drive that is still there is not taken from its holder: a GPU may have its
 * doorbells mapped, and would go on ringing them under the next driver.
 */
static void nvm_remove(struct pci_dev *pdev)
{
	struct nvm_drive *drive = pci_get_drvdata(pdev);

	mutex_lock(&drive->lock);
	drive->unbinding = true;
	mutex_unlock(&drive->lock);

	if (nvm_must_wait(drive))
		pci_notice(pdev, "waiting for process %d to close /dev/%s\n",
			   READ_ONCE(drive->holder_pid), drive->name);
	while (nvm_must_wait(drive))
		wait_event_timeout(drive->closed, list_empty(&drive->files), HZ / 4);

	mutex_lock(&drive->lock);
	if (drive->holder)
		pci_warn(pdev, "removed while open; revoking its mappings\n");
	nvm_revoke_files(drive);
	mutex_unlock(&drive->lock);

	misc_deregister(&drive->node);
	ida_free(&nvm_indices, drive->index);
	nvm_drive_put(drive);
}

/* After kexec, live queues would write into the next kernel's memory. */
static void nvm_shutdown(struct pci_dev *pdev)
{
	struct nvm_drive *drive = pci_get_drvdata(pdev);

	mutex_lock(&drive->lock);
	drive->unbinding = true;
	nvm_dma_shut_down(drive);
	mutex_unlock(&drive->lock);
}

static struct pci_driver nvm_driver = {
	.name = "libnvm helper",
	.id_table = nvm_ids,
	.probe = nvm_probe,
	.remove = nvm_remove,
	.shutdown = nvm_shutdown,
	.err_handler = &nvm_error_handlers,
};
module_pci_driver(nvm_driver);

MODULE_DESCRIPTION("Gives an NVMe drive to a process, with DMA to host and GPU memory");
MODULE_LICENSE("Dual BSD/GPL");
MODULE_VERSION(NVM_MODULE_VERSION);
