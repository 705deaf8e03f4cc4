// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Takes the place of gpu.c in a build without NVIDIA's nv-p2p.h. */

#include "libnvm.h"

u32 nvm_gpu_features(void)
{
	return 0;
}

static int nvm_gpu_pin(struct pci_dev *pdev, struct nvm_pin *pin)
{
	return -ENOPKG;
}

const struct nvm_memory nvm_gpu_memory = {
	.page_size = NVM_GPU_PAGE_SIZE,
	.pin = nvm_gpu_pin,
};
