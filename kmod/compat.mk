# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Probes for compat.h; included by Kbuild files.

# $(call nvm_probe,MACRO,WORD,HEADERS) defines MACRO if one of the headers has the word.
nvm_probe = $(shell grep -qsw $2 $(addprefix $(srctree)/include/linux/,$3) && echo -D$1)

ccflags-y += $(call nvm_probe,HAVE_VM_FLAGS_SET,vm_flags_set,mm.h)
ccflags-y += $(call nvm_probe,HAVE_OVERRIDE_ONLY,override_only,mod_devicetable.h device-id/pci.h)
ccflags-y += $(call nvm_probe,HAVE_PCIE_RESET_FLR,pcie_reset_flr,pci.h)
ccflags-y += $(call nvm_probe,HAVE_DMA_BUF_UNLOCKED,dma_buf_map_attachment_unlocked,dma-buf.h)
# Before Linux 6.13, MODULE_IMPORT_NS made its argument a string by itself.
nvm_quotes_namespace := 'define MODULE_IMPORT_NS.ns.[[:space:]]*MODULE_INFO.import_ns, ns'
ccflags-y += $(call nvm_probe,HAVE_NAMESPACE_STRING,$(nvm_quotes_namespace),module.h)
