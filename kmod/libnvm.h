/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What the files of libnvm.ko share. */
#ifndef LIBNVM_H
#define LIBNVM_H

#include <linux/fs.h>
#include <linux/kref.h>
#include <linux/miscdevice.h>
#include <linux/mutex.h>
#include <linux/pci.h>
#include <linux/sizes.h>
#include <linux/wait.h>
#include <linux/xarray.h>

#include <nvm/ioctl.h>

#define NVM_GPU_PAGE_SIZE SZ_64K

/**
 * struct nvm_drive - a bound controller
 * @ref: held by the binding and by each open file, which can outlive it
 * @pdev: the PCI function; valid until the drive is revoked
 * @regs: the controller's registers; likewise
 * @config: PCI configuration as of binding, to restore after a reset
 * @node: /dev/libnvmN
 * @name: the node's name
 * @index: the N in it
 * @lock: guards the fields below, and is taken before any mmap lock
 * @files: the holder, and the files that it or the last holder has lent
 * @holder: the file that was opened by its node, if there is one
 * @holder_pid: the process that opened it, in the initial namespace
 * @closed: woken when a file goes
 * @unbinding: no further open may succeed
 * @stuck: the last attempt to stop the controller failed
 */
struct nvm_drive {
	struct kref ref;
	struct pci_dev *pdev;
	void __iomem *regs;
	struct pci_saved_state *config;
	struct miscdevice node;
	char name[20];
	int index;

	struct mutex lock;
	struct list_head files;
	struct nvm_file *holder;
	pid_t holder_pid;
	wait_queue_head_t closed;
	bool unbinding;
	bool stuck;
};

/**
 * struct nvm_bar - the user's mappings of BAR0
 * @lock: guards @mm and @revoked, and is taken inside the mmap lock
 * @mapping: finds the mappings
 * @mm: the one address space that has them
 * @revoked: they now lead to @scratch
 * @offset_is_known: the user has been told where BAR0 starts in its page
 * @scratch: dummy pages that replace the register page and the doorbell pages
 */
struct nvm_bar {
	struct mutex lock;
	struct address_space *mapping;
	struct mm_struct *mm;
	bool revoked;
	bool offset_is_known;
	struct page *scratch[2];
};

/**
 * struct nvm_file - an open /dev/libnvmN
 * @drive: its drive, whose lock guards the fields up to @bar
 * @link: in the drive's list of files
 * @lent: the holder made it, for another process
 * @node: if it was lent, the inode that has its address_space
 * @cut_off: the drive has finished with its memory, and it has no pins
 * @pins: every struct nvm_pin, by handle
 * @last_handle: the latest handle given out
 * @bar: the mappings of BAR0
 */
struct nvm_file {
	struct nvm_drive *drive;
	struct list_head link;
	bool lent;
	struct inode *node;
	bool cut_off;
	struct xarray pins;
	unsigned long last_handle;
	struct nvm_bar bar;
};

/**
 * struct nvm_pin - a range that the drive can reach
 * @memory: its kind
 * @address: its start in the process that pinned it, or the descriptor of a dma-buf
 * @pages: its length
 * @bus: the bus address of each page
 * @legacy: made by one of libnvm's requests, so named by @address
 * @state: belongs to @memory
 */
struct nvm_pin {
	const struct nvm_memory *memory;
	u64 address;
	unsigned long pages;
	u64 *bus;
	bool legacy;
	void *state;
};

/**
 * struct nvm_memory - a kind of memory
 * @page_size: bytes for each bus address
 * @pin: sets state and fills bus, from nvm_pin_alloc_bus(); a failure leaves only bus
 * @unpin: undoes @pin, from any process
 */
struct nvm_memory {
	unsigned long page_size;
	int (*pin)(struct pci_dev *pdev, struct nvm_pin *pin);
	void (*unpin)(struct pci_dev *pdev, struct nvm_pin *pin);
};

/* driver.c */
void nvm_drive_put(struct nvm_drive *drive);

/* dma.c; those that take a drive need its lock once its node exists */
int nvm_dma_stop(struct nvm_drive *drive);
void nvm_dma_shut_down(struct nvm_drive *drive);
int nvm_dma_allow(struct nvm_drive *drive);
void nvm_restore_config(struct nvm_drive *drive);
struct iommu_domain *nvm_dma_translation(struct pci_dev *pdev);

/* error.c */
extern const struct pci_error_handlers nvm_error_handlers;

/* file.c; all need the drive's lock */
extern const struct file_operations nvm_file_operations;
int nvm_file_lend(struct file *holder);
void nvm_file_cut_off(struct nvm_file *file);
void nvm_revoke_registers(struct nvm_drive *drive);
void nvm_revoke_files(struct nvm_drive *drive);

/* ioctl.c */
long nvm_ioctl(struct file *filp, unsigned int request, unsigned long arg);

/* bar.c */
int nvm_bar_init(struct nvm_bar *bar, struct address_space *mapping);
int nvm_bar_mmap(struct file *filp, struct vm_area_struct *vma);
void nvm_bar_revoke(struct nvm_bar *bar);
void nvm_bar_destroy(struct nvm_bar *bar);

/* pin.c; all need the drive's lock */
long nvm_pin_create(struct nvm_file *file, const struct nvm_ioctl_pin *request, bool legacy);
long nvm_pin_import(struct nvm_file *file, const struct nvm_ioctl_import *request);
int nvm_pin_alloc_bus(struct nvm_pin *pin);
int nvm_pin_release(struct nvm_file *file, unsigned long handle);
int nvm_pin_release_legacy(struct nvm_file *file, u64 address);
void nvm_pin_release_all(struct nvm_file *file);

/* host.c */
extern const struct nvm_memory nvm_host_memory;

/* dmabuf.c */
extern const struct nvm_memory nvm_dma_buf_memory;

/* gpu.c, or gpu_none.c */
extern const struct nvm_memory nvm_gpu_memory;
u32 nvm_gpu_features(void);

#endif /* LIBNVM_H */
