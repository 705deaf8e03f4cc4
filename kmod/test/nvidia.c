// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* NVIDIA's own nv-p2p.c and nv-dma.c, unedited, and what needs their private structures. */

#include <os-interface.h>
#include <nv-linux.h>
#include <nv-p2p.h>

#include "mock.h"

static unsigned int table_version = NVIDIA_P2P_PAGE_TABLE_VERSION;
module_param(table_version, uint, 0644);
MODULE_PARM_DESC(table_version, "Version to write in page tables, such as 0x20000");

#undef NVIDIA_P2P_PAGE_TABLE_VERSION
#define NVIDIA_P2P_PAGE_TABLE_VERSION READ_ONCE(table_version)

#include <nv-dma.c>
#include <nv-p2p.c>

static bool untranslated;
module_param(untranslated, bool, 0644);
MODULE_PARM_DESC(untranslated, "Return BAR addresses, even where NVIDIA's code would translate");

nv_linux_state_t *nv_linux_devices;
struct semaphore nv_linux_devices_lock;

struct pci_dev *mock_pci_of(struct nv_dma_device *peer)
{
	return to_pci_dev(peer->dev);
}

/* Turns the address of one of the GPU's pages into the bus address at which @peer finds it. */
u32 mock_map_page(struct nv_dma_device *peer, u64 *address)
{
	struct nv_dma_device gpu = { .dev = &mock_gpu->dev };

	nv_dma_remap_peer_mmio = READ_ONCE(untranslated) ? NV_DMA_REMAP_PEER_MMIO_DISABLE :
							   NV_DMA_REMAP_PEER_MMIO_ENABLE;
	return nv_dma_map_peer(peer, &gpu, MOCK_BAR, MOCK_PAGE_SIZE / PAGE_SIZE, address);
}
