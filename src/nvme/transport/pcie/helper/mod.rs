//! A drive that is bound to the helper module: `/dev/libnvmN`, as `include/nvm/ioctl.h` defines it.

mod errors;
#[rustfmt::skip]
mod sys;

use std::{
    fs::{File, OpenOptions},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd},
    path::Path,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use memmap2::MmapOptions;
use nix::errno::Errno;
use parking_lot::Mutex;

use super::backend::{DmaBackend, OpenDevice, Pinned, map_registers, register_bytes};
use crate::{
    ErrorKind, Result, error,
    nvme::{
        dma::{BusAddr, Capacity, GPU_PAGE, Guard, HostMemory, Peer},
        spec::registers::DOORBELLS,
    },
    system::{Machine, PciAddress},
    wait::Backoff,
};

/// How long the module may take to stop the drive of a server that has died.
const CUT_OFF_TIMEOUT: Duration = Duration::from_secs(10);

/// The open file. Each pin holds it, since closing it would release them all.
struct Node {
    file: File,
    gpu_bytes: AtomicU64,
}

impl Node {
    /// # Safety
    /// `argument` must be what `request` takes, and all that it points to must be writable.
    unsafe fn call<T>(&self, request: sys::nvm_ioctl_request, argument: *mut T) -> nix::Result<()> {
        // SAFETY: the caller's promise.
        Errno::result(unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, argument) })
            .map(drop)
    }

    fn command(&self, request: sys::nvm_ioctl_request) -> nix::Result<()> {
        // SAFETY: the module can do nothing through a null pointer.
        unsafe { self.call(request, ptr::null_mut::<()>()) }
    }
}

struct Pin {
    node: Arc<Node>,
    handle: u64,
    gpu_bytes: u64,
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: the request reads one handle. It fails only if removal has released the pin.
        let _ = unsafe { self.node.call(sys::NVM_IOCTL_UNPIN, &mut self.handle) };
        self.node.gpu_bytes.fetch_sub(self.gpu_bytes, Relaxed);
    }
}

struct Helper {
    node: Arc<Node>,
    info: sys::nvm_ioctl_info,
    is_lent: bool,
    /// How GPU memory was last pinned.
    gpu_pins: Mutex<Option<&'static str>>,
}

pub(super) fn open(path: &Path) -> Result<OpenDevice> {
    let file = OpenOptions::new().read(true).write(true).open(path);
    adopt(file.map_err(|cause| errors::open(cause, path))?, false)
}

/// Takes a file of the module: the holder's, or one that `is_lent`.
pub(super) fn adopt(file: File, is_lent: bool) -> Result<OpenDevice> {
    let (node, mut info) = (Node { file, gpu_bytes: 0.into() }, sys::nvm_ioctl_info::default());
    // SAFETY: the request fills this structure.
    unsafe { node.call(sys::NVM_IOCTL_INFO, &mut info) }.map_err(errors::request)?;
    if info.abi_version != sys::NVM_ABI_VERSION || u64::from(info.gpu_page_size) != GPU_PAGE {
        let (theirs, ours) = (info.abi_version, sys::NVM_ABI_VERSION);
        return Err(error!(Unsupported, "the helper module has ABI {theirs}, and we need {ours}")
            .with_help(errors::REBUILD));
    }
    let address = PciAddress {
        domain: info.pci_domain,
        bus: info.pci_bus,
        device: info.pci_device,
        function: info.pci_function,
    };
    let device = Machine::this().drive(address)?.device().clone();
    let bytes = register_bytes(info.bar0_size)?;
    let start = 4096 * u64::from(info.bar0_offset_4k);
    let map =
        |offset| map_registers(&node.file, start + offset, bytes - offset).map_err(errors::map);
    let registers = if is_lent {
        let map =
            MmapOptions::new().offset(start).len(bytes as usize).map_raw_read_only(&node.file);
        HostMemory::from_map(map.map_err(errors::map)?)
    } else {
        map(0)?
    };
    let doorbells = Some(map(DOORBELLS)?);
    let backend =
        Box::new(Helper { node: Arc::new(node), info, is_lent, gpu_pins: Mutex::default() });
    Ok(OpenDevice { device, registers, doorbells, backend })
}

impl Helper {
    fn pin(&self, memory: u32, address: u64, length: u64) -> nix::Result<Pinned> {
        let (page, gpu_bytes) = match memory {
            sys::NVM_MEMORY_GPU => (self.info.gpu_page_size, length),
            _ => (self.info.host_page_size, 0),
        };
        let mut pages = vec![BusAddr(0); length.div_ceil(page.into()) as usize];
        let bus_addresses = pages.as_mut_ptr() as u64;
        let mut request =
            sys::nvm_ioctl_pin { address, length, bus_addresses, memory, flags: 0, handle: 0 };
        // SAFETY: this is the request's structure, and `pages` has room for each page's address.
        unsafe { self.node.call(sys::NVM_IOCTL_PIN, &mut request) }?;
        let release = self.hold(request.handle, gpu_bytes);
        Ok(Pinned { pages, page_shift: page.ilog2(), release })
    }

    fn hold(&self, handle: u64, gpu_bytes: u64) -> Guard {
        self.node.gpu_bytes.fetch_add(gpu_bytes, Relaxed);
        Box::new(Pin { node: self.node.clone(), handle, gpu_bytes })
    }

    /// Pins GPU memory as a dma-buf.
    fn import(&self, peer: &Peer) -> Result<Pinned> {
        if self.info.features & sys::NVM_FEATURE_DMA_BUF == 0 {
            return Err(error!(Unsupported, "the helper module is too old to import one"));
        }
        let (buffer, length) = (peer.export()?, peer.capacity().bytes());
        let page = u64::from(self.info.host_page_size);
        let mut pages = vec![BusAddr(0); (length / page) as usize];
        let (bus_addresses, fd) = (pages.as_mut_ptr() as u64, buffer.as_raw_fd());
        let mut request = sys::nvm_ioctl_import { length, bus_addresses, fd, flags: 0, handle: 0 };
        // SAFETY: this is the request's structure, and `pages` has room for each page's address.
        unsafe { self.node.call(sys::NVM_IOCTL_IMPORT, &mut request) }.map_err(errors::import)?;
        let (pages, page) = in_gpu_pages(pages, page);
        Ok(Pinned { pages, page_shift: page.ilog2(), release: self.hold(request.handle, length) })
    }
}

/// One address for each GPU page if those are whole on the bus, since kernels look them up; and its size.
fn in_gpu_pages(pages: Vec<BusAddr>, page: u64) -> (Vec<BusAddr>, u64) {
    let groups = pages.chunks((GPU_PAGE / page).max(1) as usize);
    let is_whole = |group: &[BusAddr]| {
        group[0].0.is_multiple_of(GPU_PAGE)
            && group.windows(2).all(|two| two[1].0 == two[0].0 + page)
    };
    if page < GPU_PAGE && groups.clone().all(is_whole) {
        return (groups.map(|group| group[0]).collect(), GPU_PAGE);
    }
    (pages, page)
}

impl DmaBackend for Helper {
    fn pin_host(&self, address: u64, capacity: Capacity) -> Result<Pinned> {
        self.pin(sys::NVM_MEMORY_HOST, address, capacity.bytes()).map_err(errors::host_pin)
    }

    fn pin_gpu(&self, peer: &Peer) -> Result<Pinned> {
        let by_nv_p2p = self.pin(sys::NVM_MEMORY_GPU, peer.address(), peer.capacity().bytes());
        let by_nv_p2p = by_nv_p2p.map_err(|errno| {
            let address = peer.device.as_deref().and_then(PciAddress::parse);
            let bar1 = address.and_then(|address| Machine::this().device(address)?.bar1_bytes());
            errors::gpu_pin(errno, bar1, self.node.gpu_bytes.load(Relaxed))
        });
        let (pinned, way) = match by_nv_p2p {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {
                (self.import(peer).map_err(|cause| errors::both_ways(&refusal, &cause))?, "dma-buf")
            }
            pinned => (pinned?, "nv-p2p"),
        };
        *self.gpu_pins.lock() = Some(way);
        Ok(pinned)
    }

    fn gpu_pins(&self) -> Option<&'static str> {
        *self.gpu_pins.lock()
    }

    fn translates(&self) -> bool {
        self.info.features & sys::NVM_FEATURE_IOMMU != 0
    }

    /// A client cannot stop the drive. It waits for the module or the server to cut it off.
    fn stop_dma(&self) -> Result<()> {
        if self.is_lent {
            let is_cut_off = || self.node.command(sys::NVM_IOCTL_INFO) == Err(Errno::ENODEV);
            return Backoff::SLEEP.until(CUT_OFF_TIMEOUT, is_cut_off).then_some(()).ok_or_else(
                || {
                    error!(
                        Timeout,
                        "its server has not deleted our queues, so their memory stays pinned"
                    )
                },
            );
        }
        match self.node.command(sys::NVM_IOCTL_STOP_DMA) {
            // A drive that is gone does no DMA.
            Ok(()) | Err(Errno::ENODEV) => Ok(()),
            Err(errno) => Err(errors::control(errno)),
        }
    }

    fn allow_dma(&self) -> Result<()> {
        self.node.command(sys::NVM_IOCTL_ALLOW_DMA).map_err(errors::control)
    }

    fn lend(&self) -> Result<File> {
        if self.info.features & sys::NVM_FEATURE_LEND == 0 {
            return Err(error!(Unsupported, "the helper module is too old to share a drive")
                .with_help(errors::REBUILD));
        }
        // SAFETY: the request takes no argument.
        let lent = unsafe { libc::ioctl(self.node.file.as_raw_fd(), sys::NVM_IOCTL_LEND as _, 0) };
        // SAFETY: it returns a new descriptor.
        Ok(unsafe { File::from_raw_fd(Errno::result(lent).map_err(errors::request)?) })
    }
}

/// The server's copy of a client's file. Dropping it releases the client's pins, so the client's queues
/// must have been deleted.
pub struct LentFile(pub(super) File);

impl AsFd for LentFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for LentFile {
    fn drop(&mut self) {
        // SAFETY: the request takes no argument. It fails only if the file is cut off already.
        unsafe { libc::ioctl(self.0.as_raw_fd(), sys::NVM_IOCTL_RECLAIM as _, 0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_pages_count_as_gpu_pages_only_if_all_of_those_are_whole() {
        let pages = |starts: [u64; 2]| {
            Vec::from_iter(
                starts.iter().flat_map(|it| (0..16).map(move |n| BusAddr(it + 4096 * n))),
            )
        };
        let whole = [5 * GPU_PAGE, 2 * GPU_PAGE];
        assert_eq!(in_gpu_pages(pages(whole), 4096), (whole.map(BusAddr).into(), GPU_PAGE));
        let (shifted, mut broken) = (pages([0, GPU_PAGE + 4096]), pages(whole));
        broken[20] = BusAddr(0);
        for pages in [shifted, broken] {
            assert_eq!(in_gpu_pages(pages.clone(), 4096), (pages, 4096));
        }
    }
}
