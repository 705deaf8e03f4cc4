# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#
# Builds the mock of NVIDIA's driver. It is for test guests only.
#
#   KDIR=DIR          the kernel's build tree
#   NV_P2P_DIR=DIR    the folder with NVIDIA's nv-p2p.h
#   NO_PERSISTENT=1   play a driver from before persistent pins

.PHONY: modules clean

modules clean:
	$(if $(and $(KDIR),$(NV_P2P_DIR)),,$(error pass KDIR=DIR and NV_P2P_DIR=DIR))
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@
