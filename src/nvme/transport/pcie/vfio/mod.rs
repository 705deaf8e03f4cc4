//! A drive that is bound to `vfio-pci`. It needs no module of ours, and cannot reach a GPU's memory.

mod group;
mod iova;
mod request;

use std::{
    fs::{File, OpenOptions},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    sync::Arc,
};

use vfio_bindings::bindings::vfio as sys;

use self::group::Group;
use super::backend::{DmaBackend, OpenDevice, Pinned, map_registers, register_bytes};
use crate::{
    Error, Result, error,
    nvme::{
        dma::{BusAddr, Capacity, HostMemory, Peer},
        spec::{PAGE, registers::DOORBELLS},
    },
    system::{PciAddress, PciDrive},
};

/// The command register in configuration space, and its bits.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const INTX_DISABLE: u16 = 1 << 10;

struct Vfio {
    device: File,
    address: PciAddress,
    group: Arc<Group>,
}

impl Drop for Vfio {
    fn drop(&mut self) {
        self.group.release(self.address);
    }
}

struct Run {
    group: Arc<Group>,
    iova: u64,
    bytes: u64,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.group.unmap(self.iova, self.bytes);
    }
}

/// The registers, and the doorbells alone. This needs root, and a kernel that is not locked down.
fn map_through_sysfs(drive: &PciDrive) -> Option<(HostMemory, HostMemory)> {
    let file =
        OpenOptions::new().read(true).write(true).open(drive.device().file("resource0")).ok()?;
    let bytes = register_bytes(file.metadata().ok()?.len()).ok()?;
    let map = |offset| map_registers(&file, offset, bytes - offset).ok();
    map(0).zip(map(DOORBELLS))
}

pub(super) fn open(drive: &PciDrive) -> Result<OpenDevice> {
    let (group, address) = (Group::of(drive)?, drive.address());
    let vfio = Vfio { device: group.open_device(address)?, address, group };
    vfio.set_bus_master(false).map_err(|cause| Error::os("cannot configure it", cause))?;
    // CUDA takes only the first page of a BAR that VFIO has mapped, so a GPU needs sysfs. The two
    // cannot be mixed: VFIO claims a BAR when it maps it, and with IO_STRICT_DEVMEM a claim revokes
    // every mapping that sysfs has made.
    let (registers, doorbells) = match map_through_sysfs(drive) {
        Some((registers, doorbells)) => (registers, Some(doorbells)),
        None => (vfio.map_bar()?, None),
    };
    Ok(OpenDevice { device: drive.device().clone(), registers, doorbells, backend: Box::new(vfio) })
}

impl Vfio {
    fn region(&self, index: u32) -> io::Result<sys::vfio_region_info> {
        let argsz = size_of::<sys::vfio_region_info>() as u32;
        let mut region = sys::vfio_region_info { argsz, index, ..Default::default() };
        // SAFETY: the request fills this structure, as far as `argsz` allows.
        unsafe { request::region_info(self.device.as_raw_fd(), &mut region) }?;
        Ok(region)
    }

    fn map_bar(&self) -> Result<HostMemory> {
        let bar = self.region(sys::VFIO_PCI_BAR0_REGION_INDEX);
        let bar = bar.map_err(|cause| Error::os("cannot ask about BAR0", cause))?;
        map_registers(&self.device, bar.offset, register_bytes(bar.size)?).map_err(|cause| {
            Error::os("cannot map BAR0", cause)
                .with_help("look in /proc/iomem for what else claims it")
        })
    }

    /// Also masks INTx: queues are polled, and nothing would acknowledge an interrupt.
    fn set_bus_master(&self, on: bool) -> io::Result<()> {
        let (at, mut bytes) =
            (self.region(sys::VFIO_PCI_CONFIG_REGION_INDEX)?.offset + COMMAND, [0; 2]);
        self.device.read_exact_at(&mut bytes, at)?;
        let command = u16::from_le_bytes(bytes) & !BUS_MASTER | MEMORY_SPACE | INTX_DISABLE;
        self.device.write_all_at(&(command | if on { BUS_MASTER } else { 0 }).to_le_bytes(), at)
    }
}

impl DmaBackend for Vfio {
    fn pin_host(&self, address: u64, capacity: Capacity) -> Result<Pinned> {
        let bytes = capacity.bytes();
        let iova = self.group.map(address, bytes)?;
        Ok(Pinned {
            pages: (iova..iova + bytes).step_by(PAGE as usize).map(BusAddr).collect(),
            page_shift: PAGE.ilog2(),
            release: Box::new(Run { group: self.group.clone(), iova, bytes }),
        })
    }

    /// VFIO maps what the CPU's page tables lead to, and CUDA puts no GPU memory there.
    fn pin_gpu(&self, peer: &Peer) -> Result<Pinned> {
        if peer.is_cpu_visible() {
            return self.pin_host(peer.address(), peer.capacity());
        }
        Err(error!(Unsupported, "VFIO cannot map a GPU's memory").with_help(format!(
            "give the drive to the helper module with `nvm-ctl bind {}`, or pass --path=staged",
            self.address
        )))
    }

    fn translates(&self) -> bool {
        true
    }

    fn stop_dma(&self) -> Result<()> {
        // A reset restores the command register, so bus mastering goes off first.
        let cleared = self.set_bus_master(false);
        // SAFETY: the request takes no argument.
        let reset = unsafe { request::reset(self.device.as_raw_fd()) };
        cleared.and(reset.map(drop).map_err(Into::into)).map_err(|cause| {
            Error::os("the function cannot be reset", cause).with_help("power-cycle the drive")
        })
    }

    fn allow_dma(&self) -> Result<()> {
        self.set_bus_master(true).map_err(|cause| Error::os("VFIO refused", cause))
    }
}
