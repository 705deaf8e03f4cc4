# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Probes for compat.h; included by Kbuild files.

ccflags-y += $(shell grep -qsw vm_flags_set $(srctree)/include/linux/mm.h && echo -DHAVE_VM_FLAGS_SET)
