// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * PCIe errors. Without these handlers the PCI core would leave the device
 * frozen after a fatal one, for whichever driver comes next.
 */

#include "libnvm.h"

/*
 * The link is about to be reset, and the holder's queues go with it. Its
 * pins stay until it closes, since nothing shows yet that DMA has ended.
 */
static pci_ers_result_t nvm_error_detected(struct pci_dev *pdev, pci_channel_state_t state)
{
	struct nvm_drive *drive = pci_get_drvdata(pdev);

	if (state == pci_channel_io_normal)
		return PCI_ERS_RESULT_CAN_RECOVER;

	mutex_lock(&drive->lock);
	if (drive->holder) {
		pci_warn(pdev, "fatal PCIe error while open; revoking its registers\n");
		nvm_revoke_registers(drive);
	}
	pci_clear_master(pdev);
	drive->stuck = true;
	mutex_unlock(&drive->lock);
	return state == pci_channel_io_frozen ? PCI_ERS_RESULT_NEED_RESET :
						PCI_ERS_RESULT_DISCONNECT;
}

/* The PCI core also calls this after another device's error, which may have left ours alone. */
static pci_ers_result_t nvm_slot_reset(struct pci_dev *pdev)
{
	struct nvm_drive *drive = pci_get_drvdata(pdev);
	int err = 0;

	mutex_lock(&drive->lock);
	if (drive->stuck) {
		nvm_restore_config(drive);
		err = nvm_dma_stop(drive);
	}
	mutex_unlock(&drive->lock);
	return err ? PCI_ERS_RESULT_DISCONNECT : PCI_ERS_RESULT_RECOVERED;
}

const struct pci_error_handlers nvm_error_handlers = {
	.error_detected = nvm_error_detected,
	.slot_reset = nvm_slot_reset,
};
