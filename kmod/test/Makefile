# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#
# Builds NVIDIA's nv-p2p.c, nv-dma.c and nv-dmabuf.c over a mock of the rest of its driver, for test guests.
#
#   KDIR=DIR          the kernel's build tree
#   NV_SOURCE=DIR     the source of NVIDIA's open driver, with the conftest/ of that kernel
#   NO_PERSISTENT=1   play a driver from before persistent pins

.PHONY: modules clean nvidia.o

modules clean nvidia.o:
	$(if $(and $(KDIR),$(NV_SOURCE)),,$(error pass KDIR=DIR and NV_SOURCE=DIR))
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@
