// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Whether the drive may reach memory, and through what. */

#include <linux/delay.h>
#include <linux/iommu.h>
#include <linux/jiffies.h>
#include <linux/nvme.h>

#include "compat.h"
#include "libnvm.h"

#define NVM_TIMEOUT_UNIT_MS	500
#define NVM_SETTLE_MS		2500
#define NVM_SHUTDOWN_MS		5000

/* Drives whose registers must be left alone for a while after CC.EN is cleared. */
static const struct pci_device_id nvm_slow_to_settle[] = {
	{ PCI_DEVICE(0x144d, 0xa821) },	/* Samsung */
	{ PCI_DEVICE(0x144d, 0xa822) },
	{ PCI_DEVICE(0x144d, 0xa826) },
	{ PCI_DEVICE(0x1bb1, 0x0100) },	/* Seagate */
	{ PCI_DEVICE(0x1c58, 0x0003) },	/* HGST */
	{ PCI_DEVICE(0x1c58, 0x0023) },
	{ PCI_DEVICE(0x1c5f, 0x0540) },	/* Memblaze */
	{ }
};

/* CAP.TO: how long a change of CSTS.RDY may take. */
static unsigned int nvm_ready_ms(struct nvm_drive *drive)
{
	return max(NVME_CAP_TIMEOUT(readl(drive->regs + NVME_REG_CAP)), 1U) * NVM_TIMEOUT_UNIT_MS;
}

/* Waits up to @ms until some of the CSTS @bits are set, or else until none is. */
static int nvm_wait_for_status(struct nvm_drive *drive, u32 bits, bool set, unsigned int ms)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(ms);

	for (;;) {
		bool late = time_after(jiffies, deadline);
		u32 status = readl(drive->regs + NVME_REG_CSTS);

		if (status == U32_MAX)
			return -ENODEV;
		if (!!(status & bits) == set)
			return 0;
		if (late)
			return -ETIMEDOUT;
		usleep_range(1000, 2000);
	}
}

/*
 * Decoding is off after a reset of the link, and then no register can
 * be believed. A virtual function always reports it as off.
 */
static bool nvm_decodes(struct pci_dev *pdev)
{
	u16 command;

	pci_read_config_word(pdev, PCI_COMMAND, &command);
	return (command & PCI_COMMAND_MEMORY) || pdev->is_virtfn;
}

static int nvm_disable_controller(struct nvm_drive *drive)
{
	u32 config;
	int err;

	if (!nvm_decodes(drive->pdev))
		return -ENXIO;

	config = readl(drive->regs + NVME_REG_CC);
	if (config & NVME_CC_ENABLE) {
		/* Clearing EN while the controller is still starting is undefined. */
		err = nvm_wait_for_status(drive, NVME_CSTS_RDY | NVME_CSTS_CFS, true,
					  nvm_ready_ms(drive));
		if (err)
			return err;
		writel(config & ~(NVME_CC_ENABLE | NVME_CC_SHN_MASK), drive->regs + NVME_REG_CC);
		if (pci_match_id(nvm_slow_to_settle, drive->pdev))
			msleep(NVM_SETTLE_MS);
	}
	return nvm_wait_for_status(drive, NVME_CSTS_RDY, false, nvm_ready_ms(drive));
}

/* After a reset: the configuration as of binding, in which bus mastering is off. */
void nvm_restore_config(struct nvm_drive *drive)
{
	pci_load_saved_state(drive->pdev, drive->config);
	pci_restore_state(drive->pdev);
}

static int nvm_reset_function(struct nvm_drive *drive)
{
	struct pci_dev *pdev = drive->pdev;
	int err;

	/* An unbind that waits for us holds the device lock; a plain FLR does without it. */
	err = pci_try_reset_function(pdev);
	if (err == -EAGAIN)
		err = pcie_reset_flr(pdev, false);

	nvm_restore_config(drive);
	return err;
}

/* When this returns, with any result, the drive makes no more accesses to memory. */
int nvm_dma_stop(struct nvm_drive *drive)
{
	struct pci_dev *pdev = drive->pdev;
	int err;

	drive->stuck = true;
	if (!pci_device_is_present(pdev))
		return -ENODEV;

	err = nvm_disable_controller(drive);
	pci_clear_master(pdev);
	/*
	 * This reads from the drive, and the answer cannot overtake the drive's
	 * earlier writes. It also waits for the drive's own reads to be answered.
	 */
	pci_wait_for_pending_transaction(pdev);

	if (err) {
		pci_warn(pdev, "cannot disable the controller (%pe); resetting the function\n",
			 ERR_PTR(err));
		err = nvm_reset_function(drive) ?: nvm_disable_controller(drive);
	}
	if (err) {
		pci_err(pdev, "cannot reset the function (%pe); bus mastering stays off\n",
			ERR_PTR(err));
		return -EIO;
	}
	drive->stuck = false;
	return 0;
}

/*
 * Stops DMA for good. A controller that was left running first gets a shutdown
 * notice, so that its write cache reaches the media before power can go.
 */
void nvm_dma_shut_down(struct nvm_drive *drive)
{
	struct pci_dev *pdev = drive->pdev;
	u32 config;
	int err;

	if (!pci_channel_offline(pdev) && pci_device_is_present(pdev) && nvm_decodes(pdev) &&
	    (readl(drive->regs + NVME_REG_CSTS) & ~NVME_CSTS_NSSRO) == NVME_CSTS_RDY) {
		config = readl(drive->regs + NVME_REG_CC) & ~NVME_CC_SHN_MASK;
		writel(config | NVME_CC_SHN_NORMAL, drive->regs + NVME_REG_CC);
		err = nvm_wait_for_status(drive, NVME_CSTS_SHST_CMPLT | NVME_CSTS_CFS, true,
					  NVM_SHUTDOWN_MS);
		if (err)
			pci_warn(pdev, "cannot shut the controller down (%pe)\n", ERR_PTR(err));
		else
			pci_info(pdev, "shut down a controller that was left running\n");
	}
	nvm_dma_stop(drive);
}

int nvm_dma_allow(struct nvm_drive *drive)
{
	int err;

	if (pci_channel_offline(drive->pdev) || !pci_device_is_present(drive->pdev))
		return -ENODEV;

	/* A stuck controller still has queues, in memory that may have been unpinned. */
	if (drive->stuck) {
		err = nvm_dma_stop(drive);
		if (err)
			return err;
	}
	pci_set_master(drive->pdev);
	return 0;
}

/* The IOMMU domain that translates for @pdev, or NULL if bus addresses are physical. */
struct iommu_domain *nvm_dma_translation(struct pci_dev *pdev)
{
	struct iommu_domain *domain = iommu_get_domain_for_dev(&pdev->dev);

	return domain && domain->type != IOMMU_DOMAIN_IDENTITY ? domain : NULL;
}
