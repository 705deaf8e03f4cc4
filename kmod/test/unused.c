// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* NVIDIA's files call these for revocable pins and for POWER9, and so never for libnvm.ko. */

#include <linux/bug.h>

static int mock_unused(void)
{
	return WARN(1, "NVIDIA's code called a function that the mock lacks\n");
}

#define MOCK_UNUSED(name) __alias(mock_unused) int name(void)

MOCK_UNUSED(nv_get_ibmnpu_chip_id);
MOCK_UNUSED(nv_get_ibmnpu_genreg_info);
MOCK_UNUSED(nv_register_rsync_driver);
MOCK_UNUSED(nv_unregister_rsync_driver);
MOCK_UNUSED(os_get_num_phys_pages);
MOCK_UNUSED(rm_p2p_get_pages);
MOCK_UNUSED(rm_p2p_put_pages);
MOCK_UNUSED(rm_p2p_register_callback);
