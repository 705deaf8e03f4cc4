// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The life of an open /dev/libnvmN. */

#include <linux/capability.h>
#include <linux/module.h>
#include <linux/sched.h>
#include <linux/slab.h>

#include "libnvm.h"

static bool unprivileged;
module_param(unprivileged, bool, 0644);
MODULE_PARM_DESC(unprivileged,
		 "Allow open without CAP_SYS_RAWIO; with no IOMMU, the opener can reach all memory");

static int nvm_take_drive(struct nvm_drive *drive, struct nvm_file *file)
{
	int err;

	if (drive->unbinding)
		return -ENODEV;
	if (drive->holder)
		return -EBUSY;
	err = nvm_dma_allow(drive);
	if (err)
		return err;

	kref_get(&drive->ref);
	drive->holder = file;
	WRITE_ONCE(drive->holder_pid, task_tgid_nr(current));
	return 0;
}

static void nvm_file_free(struct nvm_file *file)
{
	nvm_bar_destroy(&file->bar);
	xa_destroy(&file->pins);
	kfree(file);
}

/* The misc core keeps the node registered, and so the drive alive, while this runs. */
static int nvm_open(struct inode *inode, struct file *filp)
{
	struct nvm_drive *drive = container_of(filp->private_data, struct nvm_drive, node);
	struct nvm_file *file;
	int err;

	if (!READ_ONCE(unprivileged) && !capable(CAP_SYS_RAWIO))
		return -EPERM;

	file = kzalloc(sizeof(*file), GFP_KERNEL_ACCOUNT);
	if (!file)
		return -ENOMEM;
	file->drive = drive;
	xa_init_flags(&file->pins, XA_FLAGS_ACCOUNT);

	err = nvm_bar_init(&file->bar, filp->f_mapping) ?: mutex_lock_killable(&drive->lock);
	if (!err) {
		err = nvm_take_drive(drive, file);
		mutex_unlock(&drive->lock);
	}
	if (err) {
		nvm_file_free(file);
		return err;
	}
	filp->private_data = file;
	return nonseekable_open(inode, filp);
}

/* Cuts the file off from the drive, and the drive from memory. Needs the drive's lock. */
void nvm_file_revoke(struct nvm_file *file)
{
	/* In this order: nobody can restart the controller, so nothing can write to a pin. */
	nvm_bar_revoke(&file->bar);
	nvm_dma_shut_down(file->drive);
	nvm_pin_release_all(file);
}

static int nvm_release(struct inode *inode, struct file *filp)
{
	struct nvm_file *file = filp->private_data;
	struct nvm_drive *drive = file->drive;

	mutex_lock(&drive->lock);
	if (!drive->revoked)
		nvm_file_revoke(file);
	drive->holder = NULL;
	WRITE_ONCE(drive->holder_pid, 0);
	mutex_unlock(&drive->lock);

	wake_up(&drive->closed);
	nvm_file_free(file);
	nvm_drive_put(drive);
	return 0;
}

const struct file_operations nvm_file_operations = {
	.owner = THIS_MODULE,
	.open = nvm_open,
	.release = nvm_release,
	.mmap = nvm_bar_mmap,
	.unlocked_ioctl = nvm_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};
