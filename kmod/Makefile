# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#
# Targets: modules (the default), clean, install, load, unload, reload, dkms-install, dkms-remove.
#
#   KDIR=DIR         the kernel's build tree (default: the running kernel's)
#   NV_P2P_DIR=DIR   the folder with NVIDIA's nv-p2p.h (default: the newest under /usr/src, if any)
#   NO_GPU=1         build without that header, so that GPU memory is pinned only as a dma-buf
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
WITHOUT_NV_P2P := $(if $(NV_DIR),$(NO_GPU),1)

MODULE_VERSION := $(shell sed -n 's/^PACKAGE_VERSION="\(.*\)"/\1/p' dkms.conf)
DKMS_SOURCE := /usr/src/libnvm-$(MODULE_VERSION)
SOURCES := Kbuild Makefile compat.mk dkms.conf $(filter-out %.mod.c,$(wildcard *.c *.h))

KBUILD = $(MAKE) -C $(KDIR) M=$(CURDIR) MODULE_VERSION=$(MODULE_VERSION) \
	NV_P2P_DIR=$(NV_DIR) NO_GPU=$(WITHOUT_NV_P2P)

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

# DKMS skips a version that it has, whatever its source, so every earlier one goes first. The module
# is built once before that, so that a source which does not build leaves the old one installed.
dkms-install: modules
	$(MAKE) dkms-remove
	install -D -m 644 -t $(DKMS_SOURCE) dkms.conf
	install -D -m 644 -t $(DKMS_SOURCE)/kmod $(SOURCES)
	install -D -m 644 -t $(DKMS_SOURCE)/include/nvm ../include/nvm/ioctl.h
	printf 'NV_P2P_DIR ?= %s\nNO_GPU ?= %s\n' '$(abspath $(NV_P2P_DIR))' '$(NO_GPU)' \
		>$(DKMS_SOURCE)/kmod/dkms-options.mk
	dkms install libnvm/$(MODULE_VERSION) $(DKMS_FLAGS)

dkms-remove:
	for source in $(wildcard /usr/src/libnvm-[0-9]*); do \
		version=libnvm/$${source##*/libnvm-}; \
		test -z "$$(dkms status $$version)" || dkms remove $$version --all || exit; \
		rm -r $$source; \
	done

have-kernel:
	@test -f $(KDIR)/Makefile || { \
		echo "error: no kernel build tree at $(KDIR)"; \
		echo "help: install this kernel's headers, or pass KDIR=DIR"; \
		exit 1; } >&2

have-nvidia:
	@test "$(NO_GPU)" = 1 || test -n "$(NV_DIR)" || \
		echo "note: /usr/src/nvidia* has no nv-p2p.h, so GPU memory is pinned only as a dma-buf"
	@test "$(WITHOUT_NV_P2P)" = 1 || test -f "$(NV_DIR)/nv-p2p.h" || { \
		echo "error: NVIDIA's nv-p2p.h is not in $(NV_P2P_DIR)"; \
		echo "help: correct NV_P2P_DIR, or pass NO_GPU=1 to pin GPU memory only as a dma-buf"; \
		exit 1; } >&2
