// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The life of an open /dev/libnvmN, and of the files that it lends. */

#include <linux/anon_inodes.h>
#include <linux/capability.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/sched.h>
#include <linux/slab.h>

#include "libnvm.h"

static bool unprivileged;
module_param(unprivileged, bool, 0644);
MODULE_PARM_DESC(unprivileged,
		 "Allow open without CAP_SYS_RAWIO; with no IOMMU, the opener can reach all memory");

static void nvm_file_free(struct nvm_file *file)
{
	nvm_bar_destroy(&file->bar);
	xa_destroy(&file->pins);
	kfree(file);
}

static struct nvm_file *nvm_file_alloc(struct nvm_drive *drive, struct address_space *mapping)
{
	struct nvm_file *file = kzalloc(sizeof(*file), GFP_KERNEL_ACCOUNT);

	if (!file)
		return NULL;
	file->drive = drive;
	xa_init_flags(&file->pins, XA_FLAGS_ACCOUNT);
	if (nvm_bar_init(&file->bar, mapping)) {
		nvm_file_free(file);
		return NULL;
	}
	return file;
}

static void nvm_file_add(struct nvm_file *file)
{
	kref_get(&file->drive->ref);
	list_add_tail(&file->link, &file->drive->files);
}

static int nvm_take_drive(struct nvm_drive *drive, struct nvm_file *file)
{
	int err;

	if (drive->unbinding)
		return -ENODEV;
	/* A GPU may still ring the doorbells of a file that has been cut off. */
	if (!list_empty(&drive->files))
		return -EBUSY;
	err = nvm_dma_allow(drive);
	if (err)
		return err;

	nvm_file_add(file);
	drive->holder = file;
	WRITE_ONCE(drive->holder_pid, task_tgid_nr(current));
	return 0;
}

/* The misc core keeps the node registered, and so the drive alive, while this runs. */
static int nvm_open(struct inode *inode, struct file *filp)
{
	struct nvm_drive *drive = container_of(filp->private_data, struct nvm_drive, node);
	struct nvm_file *file;
	int err;

	if (!READ_ONCE(unprivileged) && !capable(CAP_SYS_RAWIO))
		return -EPERM;

	file = nvm_file_alloc(drive, filp->f_mapping);
	if (!file)
		return -ENOMEM;
	err = mutex_lock_killable(&drive->lock);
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

/* Returns the new file's descriptor, or an error. */
int nvm_file_lend(struct file *holder)
{
	struct nvm_file *own = holder->private_data, *file;
	struct file *filp;
	int fd;

	fd = get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		return fd;
	file = nvm_file_alloc(own->drive, holder->f_mapping);
	if (!file) {
		put_unused_fd(fd);
		return -ENOMEM;
	}
	filp = anon_inode_getfile("[libnvm]", &nvm_file_operations, file, O_RDWR);
	if (IS_ERR(filp)) {
		nvm_file_free(file);
		put_unused_fd(fd);
		return PTR_ERR(filp);
	}

	/* All anonymous files share one inode, whose mappings are not ours to revoke. */
	filp->f_mapping = holder->f_mapping;
	file->node = igrab(file_inode(holder));
	file->lent = true;
	nvm_file_add(file);
	fd_install(fd, filp);
	return fd;
}

/* The drive must have finished with the file's memory. */
void nvm_file_cut_off(struct nvm_file *file)
{
	file->cut_off = true;
	nvm_pin_release_all(file);
}

/* All files share one address_space, so their mappings can only be revoked together. */
void nvm_revoke_registers(struct nvm_drive *drive)
{
	struct nvm_file *file;

	list_for_each_entry(file, &drive->files, link)
		nvm_bar_revoke(&file->bar);
}

/* Cuts every file off from the drive, and the drive from memory. */
void nvm_revoke_files(struct nvm_drive *drive)
{
	struct nvm_file *file;

	if (!drive->holder || drive->holder->cut_off)
		return;
	/* In this order: nobody can restart the controller, so nothing can write to a pin. */
	nvm_revoke_registers(drive);
	nvm_dma_shut_down(drive);
	list_for_each_entry(file, &drive->files, link)
		nvm_file_cut_off(file);
}

static int nvm_release(struct inode *inode, struct file *filp)
{
	struct nvm_file *file = filp->private_data;
	struct nvm_drive *drive = file->drive;

	mutex_lock(&drive->lock);
	/* A lent file has pins left only if the holder is dying too. */
	if (!file->lent || !xa_empty(&file->pins))
		nvm_revoke_files(drive);
	list_del_init(&file->link);
	if (!file->lent) {
		drive->holder = NULL;
		WRITE_ONCE(drive->holder_pid, 0);
	}
	mutex_unlock(&drive->lock);

	wake_up(&drive->closed);
	iput(file->node);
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
