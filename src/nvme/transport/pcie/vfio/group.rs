//! An IOMMU group, with a domain of its own. The drives of one group share it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CString,
    fs::{File, OpenOptions},
    io,
    mem::offset_of,
    ops::RangeInclusive,
    os::fd::{AsRawFd, FromRawFd},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use nix::errno::Errno;
use parking_lot::Mutex;
use vfio_bindings::bindings::vfio::{
    self as sys, vfio_info_cap_header as Header, vfio_iommu_type1_info as Info,
    vfio_iommu_type1_info_cap_iova_range as Ranges,
};
use zerocopy::{FromBytes, IntoBytes};

use super::{iova::IovaSpace, request};
use crate::{
    Error, Result, error,
    nvme::transport::pcie::backend::over_memlock,
    system::{Machine, PciAddress, PciDrive, VFIO_DRIVER},
};

/// The kernel lets a group be open only once.
static OPEN: Mutex<BTreeMap<PathBuf, Weak<Group>>> = Mutex::new(BTreeMap::new());

pub struct Group {
    group: File,
    container: File,
    space: Mutex<IovaSpace>,
    /// The kernel would open a device a second time.
    in_use: Mutex<BTreeSet<PciAddress>>,
}

fn open_node(node: &Path) -> Result<File> {
    OpenOptions::new().read(true).write(true).open(node).map_err(|cause| {
        let help = match cause.kind() {
            io::ErrorKind::ResourceBusy => {
                let opener = Machine::this().openers(&[node.into()]).pop_first();
                let process = opener.map_or("another process".into(), |(_, process)| process);
                return error!(Os, "{} is open in {process}", node.display()).with_help(
                    "one process holds an IOMMU group at a time; wait for it, or end it",
                );
            }
            io::ErrorKind::NotFound => {
                "run `modprobe vfio-pci`; a container needs /dev/vfio".into()
            }
            _ => format!("run as root, or `chown` {} to this user", node.display()),
        };
        Error::os(node.display(), cause).with_help(help)
    })
}

fn not_viable(drive: &PciDrive) -> Error {
    let others = drive.device().iommu_neighbours().into_iter().filter_map(|other| {
        let harmless = [VFIO_DRIVER, "pci-stub", "pcieport"];
        let driver = other.driver().filter(|driver| !harmless.contains(&&**driver))?;
        Some(format!("{} ({driver})", other.address()))
    });
    let others = others.collect::<Vec<_>>().join(", ");
    error!(Unsupported, "other drivers hold devices of its IOMMU group: {others}")
        .with_help("give those to vfio-pci too, or use the helper module")
}

/// The addresses that the IOMMU can map, from the chain of capabilities that follows its info.
fn usable_ranges(container: &File) -> Option<Vec<RangeInclusive<u64>>> {
    let mut buffer = vec![0u64; 8192];
    let size = size_of_val(&buffer[..]) as u32;
    buffer.as_mut_bytes()[..4].copy_from_slice(&size.to_ne_bytes());
    // SAFETY: the buffer is aligned for the structure, whose first field says how long it is.
    unsafe { request::iommu_info(container.as_raw_fd(), buffer.as_mut_ptr().cast()) }.ok()?;
    fn get<T: FromBytes>(buffer: &[u64], at: usize) -> Option<T> {
        Some(T::read_from_prefix(buffer.as_bytes().get(at..)?).ok()?.0)
    }
    let link = |at| get::<u32>(&buffer, at).map(|next| next as usize).filter(|&next| next != 0);
    let first = link(offset_of!(Info, cap_offset));
    let mut chain = std::iter::successors(first, |at| link(at + offset_of!(Header, next)));
    let wanted = sys::VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16;
    let at = chain.find(|&at| get(&buffer, at) == Some(wanted))?;
    let count: u32 = get(&buffer, at + offset_of!(Ranges, nr_iovas))?;
    let starts =
        (at + offset_of!(Ranges, iova_ranges)..).step_by(size_of::<sys::vfio_iova_range>());
    starts
        .take(count as usize)
        .map(|at| get(&buffer, at).map(|[from, to]: [u64; 2]| from..=to))
        .collect()
}

impl Group {
    /// The group of a drive that `vfio-pci` holds.
    pub fn of(drive: &PciDrive) -> Result<Arc<Self>> {
        let node = drive.vfio_node().ok_or_else(|| error!(Unsupported, "it has no IOMMU group"))?;
        let mut open = OPEN.lock();
        if let Some(group) = open.get(&node).and_then(Weak::upgrade) {
            return Ok(group);
        }
        let group = Arc::new(Self::open(drive, &node)?);
        open.insert(node, Arc::downgrade(&group));
        Ok(group)
    }

    fn open(drive: &PciDrive, node: &Path) -> Result<Self> {
        let (container, group) = (open_node("/dev/vfio/vfio".as_ref())?, open_node(node)?);
        let (container_fd, kind) = (container.as_raw_fd(), sys::VFIO_TYPE1v2_IOMMU as i32);
        // SAFETY: the request takes a number.
        if unsafe { request::check_extension(container_fd, kind) } != Ok(1) {
            return Err(error!(Unsupported, "VFIO has no driver for the IOMMU")
                .with_help("run `modprobe vfio_iommu_type1`"));
        }
        let mut status =
            sys::vfio_group_status { argsz: size_of::<sys::vfio_group_status>() as u32, flags: 0 };
        // SAFETY: the request fills this structure.
        unsafe { request::group_status(group.as_raw_fd(), &mut status) }
            .map_err(|errno| Error::os("cannot ask about its IOMMU group", errno))?;
        if status.flags & sys::VFIO_GROUP_FLAGS_VIABLE == 0 {
            return Err(not_viable(drive));
        }
        // SAFETY: the request reads one descriptor.
        unsafe { request::set_container(group.as_raw_fd(), &container_fd) }
            .map_err(|errno| Error::os("cannot take its IOMMU group", errno))?;
        // SAFETY: the request takes a number.
        unsafe { request::set_iommu(container_fd, kind) }.map_err(|errno| {
            Error::os("cannot give it an IOMMU domain", errno).with_help(
                "see dmesg; without interrupt remapping, vfio_iommu_type1 needs allow_unsafe_interrupts=1",
            )
        })?;
        // Every 64-bit IOMMU has at least 39 bits.
        let usable = usable_ranges(&container).unwrap_or_else(|| vec![0..=(1 << 39) - 1]);
        Ok(Self {
            group,
            container,
            space: IovaSpace::new(usable).into(),
            in_use: Mutex::default(),
        })
    }

    /// Opens one of its devices, which resets it. Follow with [`Group::release`].
    pub fn open_device(&self, address: PciAddress) -> Result<File> {
        let mut in_use = self.in_use.lock();
        if in_use.contains(&address) {
            return Err(error!(Os, "this process already has it open"));
        }
        let name = CString::new(address.to_string()).expect("an address holds no NUL");
        // SAFETY: the request reads a string.
        let fd = unsafe { request::open_device(self.group.as_raw_fd(), name.as_ptr()) }
            .map_err(|errno| Error::os("VFIO refused", errno).with_help("dmesg has the reason"))?;
        in_use.insert(address);
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(unsafe { File::from_raw_fd(fd) })
    }

    pub fn release(&self, address: PciAddress) {
        self.in_use.lock().remove(&address);
    }

    /// Pins whole pages, and maps them as one run. Returns its start.
    pub fn map(&self, address: u64, bytes: u64) -> Result<u64> {
        let no_room = || {
            error!(OutOfMemory, "the IOMMU has no room").with_help("use fewer or smaller buffers")
        };
        let iova = self.space.lock().take(bytes).ok_or_else(no_room)?;
        let map = sys::vfio_iommu_type1_dma_map {
            argsz: size_of::<sys::vfio_iommu_type1_dma_map>() as u32,
            flags: sys::VFIO_DMA_MAP_FLAG_READ | sys::VFIO_DMA_MAP_FLAG_WRITE,
            vaddr: address,
            iova,
            size: bytes,
        };
        // SAFETY: the request reads this structure, and the kernel checks the range.
        let Err(errno) = (unsafe { request::map_dma(self.container.as_raw_fd(), &map) }) else {
            return Ok(iova);
        };
        self.space.lock().give_back(iova);
        Err(match errno {
            Errno::ENOMEM if Machine::this().memlock_binds() => over_memlock(),
            Errno::ENOSPC => no_room(),
            _ => Error::os("VFIO refused", errno),
        })
    }

    pub fn unmap(&self, iova: u64, bytes: u64) {
        let argsz = size_of::<sys::vfio_iommu_type1_dma_unmap>() as u32;
        let mut unmap =
            sys::vfio_iommu_type1_dma_unmap { argsz, iova, size: bytes, ..Default::default() };
        // SAFETY: this is the request's structure. If it fails, the run stays mapped and taken.
        if unsafe { request::unmap_dma(self.container.as_raw_fd(), &mut unmap) }.is_ok() {
            self.space.lock().give_back(iova);
        }
    }
}
