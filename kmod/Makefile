# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#
# Targets: modules (the default), clean, install, load, unload, reload, dkms-install, dkms-remove.
#
#   KDIR=DIR         the kernel's build tree (default: the running kernel's)
#   NV_P2P_DIR=DIR   the folder with NVIDIA's nv-p2p.h (default: the newest under /usr/src)
#   NO_GPU=1         build without GPU support, and so without that header
#   PARAMS=...       module parameters for load and reload
#   DKMS_FLAGS=...   further arguments for dkms install, such as -k VERSION

# dkms-install records its NV_P2P_DIR and NO_GPU here, for the builds that DKMS starts.
-include dkms-options.mk

KDIR ?= /lib/modules/$(shell uname -r)/build
NV_HEADERS := $(wildcard /usr/src/nvidia*/nvidia/nv-p2p.h /usr/src/nvidia*/kernel-open/nvidia/nv-p2p.h)
# Folders are named like nvidia-580.65.06 or nvidia-current-open-535.261.03; the version decides.
NV_NEWEST := $(dir $(shell printf '%s\n' $(NV_HEADERS) | \
	sed 's/^[^0-9]*\([0-9.]*\).*/\1 &/' | sort -V | tail -n 1 | cut -d ' ' -f 2))
NV_DIR := $(abspath $(or $(NV_P2P_DIR),$(NV_NEWEST)))

MODULE_VERSION := $(shell sed -n 's/^PACKAGE_VERSION="\(.*\)"/\1/p' dkms.conf)
DKMS_SOURCE := /usr/src/libnvm-$(MODULE_VERSION)
SOURCES := Kbuild Makefile compat.mk dkms.conf $(filter-out %.mod.c,$(wildcard *.c *.h))

KBUILD = $(MAKE) -C $(KDIR) M=$(CURDIR) MODULE_VERSION=$(MODULE_VERSION) \
	NV_P2P_DIR=$(NV_DIR) NO_GPU=$(NO_GPU)

.PHONY: modules clean install load unload reload dkms-install dkms-remove have-kernel have-nvidia

modules: have-kernel have-nvidia
	+$(KBUILD) modules

clean: have-kernel
	+$(KBUILD) clean

install: modules
	+$(KBUILD) modules_install

# Only a missing module is built, so that loading keeps a signature and leaves root no files.
libnvm.ko:
	$(MAKE) modules

load: libnvm.ko
	insmod libnvm.ko $(PARAMS)

unload:
	if [ -d /sys/module/libnvm ]; then rmmod libnvm; fi

reload: unload
	$(MAKE) load

dkms-install: have-nvidia
	install -D -m 644 -t $(DKMS_SOURCE) dkms.conf
	install -D -m 644 -t $(DKMS_SOURCE)/kmod $(SOURCES)
	install -D -m 644 -t $(DKMS_SOURCE)/include/nvm ../include/nvm/ioctl.h
	printf 'NV_P2P_DIR ?= %s\nNO_GPU ?= %s\n' '$(abspath $(NV_P2P_DIR))' '$(NO_GPU)' \
		>$(DKMS_SOURCE)/kmod/dkms-options.mk
	dkms install libnvm/$(MODULE_VERSION) $(DKMS_FLAGS)

dkms-remove:
	dkms remove libnvm/$(MODULE_VERSION) --all
	rm -r $(DKMS_SOURCE)

have-kernel:
	@test -f $(KDIR)/Makefile || { \
		echo "error: no kernel build tree at $(KDIR)"; \
		echo "help: install this kernel's headers, or pass KDIR=DIR"; \
		exit 1; } >&2

have-nvidia:
	@test "$(NO_GPU)" = 1 || test -f "$(NV_DIR)/nv-p2p.h" || { \
		echo "error: NVIDIA's nv-p2p.h is not in $(or $(NV_P2P_DIR),/usr/src/nvidia*)"; \
		echo "help: install the source of NVIDIA's open driver, pass NV_P2P_DIR=DIR,"; \
		echo "      or pass NO_GPU=1 for a module that pins host memory only"; \
		exit 1; } >&2
