// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* NVIDIA's own nv-p2p.c, nv-dma.c and nv-dmabuf.c, unedited, and what needs their structures. */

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

/* The exporter takes BAR1 for the GPU's memory, and the mock's is in another. */
static u32 mock_map_exported(struct nv_dma_device *peer, u64 *address)
{
	if (!mock_admit_peer(peer, *address))
		return NV_ERR_NOT_SUPPORTED;
	return mock_map_page(peer, address);
}

#define nv_dma_map_peer(peer, gpu, bar, pages, address) mock_map_exported(peer, address)
#include <nv-dmabuf.c>

int mock_export(const struct mock_range *range)
{
	static nv_state_t gpu = { .dma_buf_supported = true };
	nv_ioctl_export_to_dma_buf_fd_t *request = kzalloc(sizeof(*request), GFP_KERNEL);
	int fd;

	if (!request)
		return -ENOMEM;
	request->fd = -1;
	request->totalObjects = 1;
	request->numObjects = 1;
	request->totalSize = range->length;
	request->offsets[0] = range->address;
	request->sizes[0] = range->length;
	fd = nv_dma_buf_export(&gpu, request) == NV_OK ? request->fd : -EOPNOTSUPP;
	kfree(request);
	return fd;
}
