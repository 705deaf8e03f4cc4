/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* clang-format off */
/*
 * The interface of libnvm.ko. Each drive bound to it is a node, /dev/libnvmN.
 *
 * open() takes the drive, with its controller disabled and DMA allowed.
 *   EPERM   no CAP_SYS_RAWIO, and the parameter "unprivileged" is off
 *   EBUSY   already open; /sys/class/misc/libnvmN/holder has the process id,
 *           or 0 if only files that the last holder lent are still open
 *   ENODEV  the drive is being unbound, or is gone
 *   EIO     the controller can be neither disabled nor reset
 *
 * mmap() maps BAR0's pages, uncached, and fills the page tables before it returns.
 * fork() does not copy the mapping. Once the drive is removed, or has had a
 * fatal PCIe error, the mapping leads to scratch memory that starts as all ones.
 *   EINVAL  not MAP_SHARED, or past the end of BAR0; or BAR0 does not start a page,
 *           and NVM_IOCTL_INFO has not been asked where it does
 *   EPERM   a lent file may not write the page of registers, unless the host's
 *           pages are over 4 KiB, so that the doorbells are in it too
 *   EBUSY   another process has mapped BAR0 through this open file
 *   ENODEV  the drive was removed
 *
 * The last close() or munmap() shuts down a controller that is still running,
 * stops DMA, and then releases every pin.
 *
 * The holder can share the drive: NVM_IOCTL_LEND makes a further file, with pins
 * and mappings of its own, for another process. When the holder closes, DMA
 * stops and every lent file is cut off as by a removal. So are all files if one
 * that was lent closes with pins, and has not been reclaimed.
 *
 * Every ioctl can fail with:
 *   ENODEV  the drive was removed, or has had a fatal PCIe error, or the file was
 *           lent and has been cut off; close it
 *   EPERM   the request is not for this kind of file
 *   EFAULT  a pointer is bad
 *   ENOTTY  the request is unknown
 */
#ifndef NVM_IOCTL_H
#define NVM_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Changes only if something below changes meaning. Additions get a feature bit. */
#define NVM_ABI_VERSION		1

/* The module was built with NVIDIA's nv-p2p calls, which NVM_MEMORY_GPU needs. */
#define NVM_FEATURE_GPU		0x1
/* A GPU driver that offers persistent pins is loaded now. */
#define NVM_FEATURE_GPU_DRIVER	0x2
/* An IOMMU translates the drive's DMA, so it reaches pinned memory only. */
#define NVM_FEATURE_IOMMU	0x4
/* NVM_IOCTL_LEND and NVM_IOCTL_RECLAIM exist. */
#define NVM_FEATURE_LEND	0x8
/* NVM_IOCTL_IMPORT exists. */
#define NVM_FEATURE_DMA_BUF	0x10

/**
 * struct nvm_ioctl_info - what NVM_IOCTL_INFO reports
 * @abi_version: NVM_ABI_VERSION
 * @features: NVM_FEATURE_* bits; ignore unknown ones
 * @bar0_size: size of BAR0 in bytes
 * @host_page_size: bytes for each bus address of a host pin
 * @gpu_page_size: bytes for each bus address of a GPU pin
 * @pci_domain: the drive's PCI domain
 * @pci_bus: its bus
 * @pci_device: its device number
 * @pci_function: its function
 * @bar0_offset_4k: where BAR0 starts in its host page, in units of 4 KiB; zero
 *                  unless that page is larger than BAR0
 */
struct nvm_ioctl_info {
	__u32 abi_version;
	__u32 features;
	__u64 bar0_size;
	__u32 host_page_size;
	__u32 gpu_page_size;
	__u32 pci_domain;
	__u8 pci_bus;
	__u8 pci_device;
	__u8 pci_function;
	__u8 bar0_offset_4k;
};

#define NVM_MEMORY_HOST		1
#define NVM_MEMORY_GPU		2

/* The longest range that one pin may cover: 512 GiB. */
#define NVM_PIN_MAX_LENGTH	0x8000000000ULL

/**
 * struct nvm_ioctl_pin - the argument of NVM_IOCTL_PIN
 * @address: start of the range in the calling process, aligned to its page size
 * @length: bytes in the range, a multiple of its page size
 * @bus_addresses: pointer to an array that receives a __u64 for each page
 * @memory: NVM_MEMORY_HOST or NVM_MEMORY_GPU
 * @flags: zero
 * @handle: receives the pin's name: never 0, and never reused by this open file
 *
 * A host pin is contiguous on the bus under a translating IOMMU, and otherwise
 * wherever the memory is physically contiguous. GPU pages may lie anywhere.
 *
 * A pin that fails leaves nothing behind. The errors are:
 *   EINVAL         the range is empty, misaligned or too long, or a field is unknown
 *   EFAULT         the range is not writable host memory that can stay pinned,
 *                  or does not lie within one GPU allocation
 *   ENOMEM         the kernel is out of memory, or the range is larger than RAM
 *   EADDRNOTAVAIL  the IOMMU has no room, or DMA would go through a bounce buffer
 *   EDQUOT         host: over RLIMIT_MEMLOCK, without CAP_IPC_LOCK
 *   ENOPKG         GPU: the module was built without nv-p2p
 *   ENXIO          GPU: NVIDIA's open driver is not loaded
 *   EOPNOTSUPP     GPU: the driver or the GPU has no persistent pins, or the
 *                  driver refuses this drive as a peer
 *   ENOSPC         GPU: BAR1 is full
 *   EPROTO         GPU: the driver's tables have a layout unknown to the module
 *   EIO            GPU: any other failure in the driver; see the kernel log
 */
struct nvm_ioctl_pin {
	__u64 address;
	__u64 length;
	__u64 bus_addresses;
	__u32 memory;
	__u32 flags;
	__u64 handle;
};

/**
 * struct nvm_ioctl_import - the argument of NVM_IOCTL_IMPORT
 * @length: bytes in the dma-buf, a multiple of the host's page size
 * @bus_addresses: pointer to an array that receives a __u64 for each host page
 * @fd: the dma-buf, open for writing. It may be closed afterwards
 * @flags: zero
 * @handle: receives the pin's name, as from NVM_IOCTL_PIN
 *
 * The pin holds the dma-buf, and so its exporter, which cannot move the memory.
 *
 * An import that fails leaves nothing behind. Apart from ENOMEM and EADDRNOTAVAIL:
 *   EBADF          @fd is not open, or not for writing
 *   EINVAL         it is no dma-buf, @length is not its length, or a field is unknown
 *   EREMOTEIO      the exporter does not map it for this drive; see the kernel log
 *   EPROTO         the exporter's addresses are not whole pages, or lead nowhere
 */
struct nvm_ioctl_import {
	__u64 length;
	__u64 bus_addresses;
	__s32 fd;
	__u32 flags;
	__u64 handle;
};

/**
 * struct nvm_ioctl_legacy_map - libnvm's form of a pin, named by its address
 * @address: start of the range; it is rounded down to a page
 * @pages: number of pages
 * @bus_addresses: pointer to an array that receives a __u64 for each page
 */
struct nvm_ioctl_legacy_map {
	__u64 address;
	__u64 pages;
	__u64 bus_addresses;
};

#define NVM_IOCTL_TYPE		0x80

/**
 * enum nvm_ioctl_request - the requests, as an enum so that bindgen evaluates them
 * @NVM_IOCTL_LEGACY_MAP_HOST: libnvm's NVM_MAP_HOST_MEMORY
 * @NVM_IOCTL_LEGACY_MAP_GPU: libnvm's NVM_MAP_DEVICE_MEMORY
 * @NVM_IOCTL_LEGACY_UNMAP: libnvm's NVM_UNMAP_MEMORY. Takes a pointer to the
 *	address of a legacy pin; EINVAL if there is none.
 * @NVM_IOCTL_INFO: Describe the module and the drive.
 * @NVM_IOCTL_PIN: Pin a range and map it for the drive.
 * @NVM_IOCTL_UNPIN: Release a pin. Takes a pointer to its handle; ENOENT if
 *	there is none. The drive must have finished with the memory.
 * @NVM_IOCTL_STOP_DMA: Disable the controller, reset the function if that
 *	fails, and clear bus mastering. Pins and mappings stay. EIO if the reset
 *	failed too; bus mastering is off even then. The argument is ignored.
 * @NVM_IOCTL_ALLOW_DMA: Set bus mastering again. EIO if the controller can
 *	still be neither disabled nor reset. The argument is ignored.
 * @NVM_IOCTL_LEND: Returns the descriptor of a new file, which can pin memory
 *	and ring doorbells, but neither stop nor allow DMA, nor lend. The argument
 *	is ignored.
 * @NVM_IOCTL_RECLAIM: On a lent file: release its pins, and refuse all further
 *	requests. Its queues must have been deleted. The argument is ignored.
 * @NVM_IOCTL_IMPORT: Pin all of a dma-buf and map it for the drive.
 */
enum nvm_ioctl_request {
	NVM_IOCTL_LEGACY_MAP_HOST = _IOW(NVM_IOCTL_TYPE, 1, struct nvm_ioctl_legacy_map),
	NVM_IOCTL_LEGACY_MAP_GPU = _IOW(NVM_IOCTL_TYPE, 2, struct nvm_ioctl_legacy_map),
	NVM_IOCTL_LEGACY_UNMAP = _IOW(NVM_IOCTL_TYPE, 3, __u64),
	NVM_IOCTL_INFO = _IOR(NVM_IOCTL_TYPE, 0x10, struct nvm_ioctl_info),
	NVM_IOCTL_PIN = _IOWR(NVM_IOCTL_TYPE, 0x11, struct nvm_ioctl_pin),
	NVM_IOCTL_UNPIN = _IOW(NVM_IOCTL_TYPE, 0x12, __u64),
	NVM_IOCTL_STOP_DMA = _IO(NVM_IOCTL_TYPE, 0x13),
	NVM_IOCTL_ALLOW_DMA = _IO(NVM_IOCTL_TYPE, 0x14),
	NVM_IOCTL_LEND = _IO(NVM_IOCTL_TYPE, 0x15),
	NVM_IOCTL_RECLAIM = _IO(NVM_IOCTL_TYPE, 0x16),
	NVM_IOCTL_IMPORT = _IOWR(NVM_IOCTL_TYPE, 0x17, struct nvm_ioctl_import),
};

#endif /* NVM_IOCTL_H */
