// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* What NVIDIA's files call, and the mock has no need of. */

#include <linux/bug.h>

static int mock_unused(void)
{
	return WARN(1, "NVIDIA's code called a function that the mock lacks\n");
}

/* These are for revocable pins and for POWER9, and so are never called for libnvm.ko. */
#define MOCK_UNUSED(name) __alias(mock_unused) int name(void)

MOCK_UNUSED(nv_get_ibmnpu_chip_id);
MOCK_UNUSED(nv_get_ibmnpu_genreg_info);
MOCK_UNUSED(nv_register_rsync_driver);
MOCK_UNUSED(nv_unregister_rsync_driver);
MOCK_UNUSED(os_get_num_phys_pages);
MOCK_UNUSED(rm_p2p_get_pages);
MOCK_UNUSED(rm_p2p_put_pages);
MOCK_UNUSED(rm_p2p_register_callback);

static int mock_nothing(void)
{
	return 0;
}

/* The mock has neither locks nor clients, and a dma-buf holds the module by itself. */
#define MOCK_NOTHING(name) __alias(mock_nothing) int name(void)

MOCK_NOTHING(nvidia_dev_put);
MOCK_NOTHING(rm_acquire_all_gpus_lock);
MOCK_NOTHING(rm_acquire_api_lock);
MOCK_NOTHING(rm_acquire_gpu_lock);
MOCK_NOTHING(rm_dma_buf_get_client_and_device);
MOCK_NOTHING(rm_dma_buf_put_client_and_device);
MOCK_NOTHING(rm_release_all_gpus_lock);
MOCK_NOTHING(rm_release_api_lock);
MOCK_NOTHING(rm_release_gpu_lock);
