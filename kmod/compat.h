/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Differences between kernels. compat.mk finds them by looking, since vendors backport. */
#ifndef LIBNVM_COMPAT_H
#define LIBNVM_COMPAT_H

#include <linux/mm.h>

#ifndef HAVE_VM_FLAGS_SET
static inline void vm_flags_set(struct vm_area_struct *vma, vm_flags_t flags)
{
	vma->vm_flags |= flags;
}
#endif

#endif /* LIBNVM_COMPAT_H */
