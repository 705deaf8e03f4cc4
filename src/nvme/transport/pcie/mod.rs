//! The transport to a controller on the PCIe bus, through the helper module or VFIO.

mod backend;
mod helper;
mod huge;
mod vfio;

use std::{
    fs::{self, File},
    mem,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use self::backend::{DmaBackend, OpenDevice, Pinned};
pub use self::helper::LentFile;
use super::{Doorbells, DriveKind, Transport, shared::Client};
use crate::{
    Result, error,
    nvme::{
        dma::{self, Capacity, Contiguity, DmaMemory, Guard, HostMemory, Length, Mapping, Peer},
        spec::registers::DOORBELLS,
    },
    system::{self, HELPER_DRIVER, Machine, PciAddress, PciId, VFIO_DRIVER, page_bytes},
};

/// A pin and then its memory, which are given up only if the drive is known to be under control.
struct Hold {
    parts: Option<(Guard, Guard)>,
    runaway: Arc<AtomicBool>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.runaway.load(Ordering::Relaxed) {
            mem::forget(self.parts.take());
        }
    }
}

/// A controller on the PCIe bus. Unless a server has lent it, no other process can use it until this
/// is dropped.
pub struct PcieTransport {
    address: PciAddress,
    id: Option<PciId>,
    registers: HostMemory,
    doorbells: Doorbells,
    backend: Box<dyn DmaBackend>,
    /// Set from when DMA could not be stopped until the controller has been reset.
    runaway: Arc<AtomicBool>,
    /// It is dropped last, since the server then lends our doorbells to others.
    server: Option<Client>,
}

impl PcieTransport {
    /// Opens the drive at `address`, through whichever of the helper module and VFIO holds it.
    pub fn open(address: PciAddress) -> Result<Arc<Self>> {
        let drive = Machine::this().drive(address)?;
        let opened = match (drive.device().driver().as_deref(), drive.helper_node()) {
            (Some(HELPER_DRIVER), Some(node)) => helper::open(&node),
            (Some(VFIO_DRIVER), _) => vfio::open(&drive),
            (driver, _) => {
                let mut help = format!("`nvm-ctl bind {address}` gives it to the helper module");
                if let Some(disk) = drive.disks().first() {
                    help += &format!("; or leave it with Linux, and pass /dev/{}", disk.name);
                }
                let driver = driver.unwrap_or("no driver");
                Err(error!(Invalid, "{driver} holds it; it must be the helper module or vfio-pci")
                    .with_help(help))
            }
        };
        opened
            .map(|it| Self::new(it, None))
            .map_err(|error| error.context(format!("cannot open {address}")))
    }

    /// Whether `path` is named like a node of the helper module, or is a link to one.
    pub fn is_node(path: &Path) -> bool {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let index = path.to_str().and_then(|path| path.strip_prefix("/dev/libnvm"));
        index.is_some_and(|index| index.parse::<u32>().is_ok())
    }

    /// Opens the drive behind a `/dev/libnvmN`.
    pub fn open_node(node: &Path) -> Result<Arc<Self>> {
        let what = || format!("cannot open {}", node.display());
        helper::open(node).map(|it| Self::new(it, None)).map_err(|error| error.context(what()))
    }

    /// Takes the `file` that `server` has lent.
    pub fn lent(file: File, server: Client) -> Result<Arc<Self>> {
        Ok(Self::new(helper::adopt(file, true)?, Some(server)))
    }

    fn new(opened: OpenDevice, server: Option<Client>) -> Arc<Self> {
        let OpenDevice { device, registers, doorbells, backend } = opened;
        let doorbells = doorbells.map_or(Doorbells::Relayed, |it| Doorbells::Mmio(Arc::new(it)));
        let (address, id) = (device.address(), device.id());
        Arc::new(Self {
            address,
            id,
            registers,
            doorbells,
            backend,
            runaway: Arc::default(),
            server,
        })
    }

    fn hold(&self, Pinned { pages, page_shift, release }: Pinned, memory: Guard) -> Mapping {
        let hold = Hold { parts: Some((release, memory)), runaway: self.runaway.clone() };
        // SAFETY: the kernel has pinned these pages of `memory` for the drive, and `hold` keeps both.
        unsafe { Mapping::new(pages, page_shift, Box::new(hold)) }
    }

    /// Pins the first `capacity` of `memory`.
    fn pin(&self, memory: HostMemory, capacity: Capacity) -> Result<DmaMemory> {
        let memory = Arc::new(memory);
        Ok(DmaMemory { mappings: vec![self.map_host(&memory, capacity, Contiguity::Any)?], memory })
    }

    fn register(&self, offset: u64) -> *mut u32 {
        match &self.doorbells {
            // A client may write through this mapping alone.
            Doorbells::Mmio(doorbells) if offset >= DOORBELLS => doorbells.word(offset - DOORBELLS),
            _ => self.registers.word(offset),
        }
        .as_ptr()
    }
}

impl Transport for PcieTransport {
    fn kind(&self) -> DriveKind {
        DriveKind::Pcie
    }

    fn gpu_pins(&self) -> Option<&'static str> {
        self.backend.gpu_pins()
    }

    fn server(&self) -> Option<&Client> {
        self.server.as_ref()
    }

    fn lend(&self) -> Result<Option<LentFile>> {
        self.backend.lend().map(|file| Some(LentFile(file)))
    }

    fn read32(&self, offset: u64) -> u32 {
        // SAFETY: `register` checks that the word is aligned and inside the mapping.
        let value = unsafe { self.register(offset).read_volatile() };
        // Memory is reused only after CSTS has shown that the controller has stopped.
        dma::read_barrier();
        u32::from_le(value)
    }

    unsafe fn write32(&self, offset: u64, value: u32) {
        // Entries must be in memory, and completions read, before the doorbell announces them.
        dma::barrier();
        // SAFETY: as in `read32`.
        unsafe { self.register(offset).write_volatile(value.to_le()) }
    }

    fn register_bytes(&self) -> u64 {
        self.registers.bytes()
    }

    fn doorbells(&self) -> Doorbells {
        self.doorbells.clone()
    }

    fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory> {
        let capacity = Length(capacity.bytes()).padded(page_bytes())?;
        system::check_memory(capacity)?;
        let contiguous_anyway = self.backend.translates() || capacity.bytes() == page_bytes();
        if contiguity == Contiguity::Any || contiguous_anyway {
            return self.pin(HostMemory::anonymous(capacity)?, capacity);
        }
        huge::allocate(capacity, |memory| self.pin(memory, capacity))
    }

    /// The memory's pages were chosen when it was allocated, so contiguity has no part.
    fn map_host(
        &self,
        memory: &Arc<HostMemory>,
        capacity: Capacity,
        _: Contiguity,
    ) -> Result<Mapping> {
        let capacity = Length(capacity.bytes()).padded(page_bytes())?;
        assert!(
            capacity.bytes() <= memory.bytes().next_multiple_of(page_bytes()),
            "outside the memory"
        );
        let what = || format!("cannot pin {capacity} of host memory for {}", self.address);
        let pinned = self.backend.pin_host(memory.address(), capacity);
        Ok(self.hold(pinned.map_err(|error| error.context(what()))?, Box::new(memory.clone())))
    }

    /// Where GPU pages lie on the bus is for the GPU's driver to say, so contiguity has no part.
    fn map_peer(&self, peer: &Peer, _: Contiguity) -> Result<Mapping> {
        let (pinned, whose) = match &peer.device {
            Some(gpu) => (self.backend.pin_gpu(peer), format!("GPU {gpu}")),
            None => (self.backend.pin_host(peer.address(), peer.capacity()), "host memory".into()),
        };
        let what = || format!("cannot pin {} of {whose} for {}", peer.capacity(), self.address);
        Ok(self.hold(pinned.map_err(|error| error.context(what()))?, Box::new(peer.owner())))
    }

    fn stop_dma(&self) -> Result<()> {
        let result = self.backend.stop_dma();
        self.runaway.store(result.is_err(), Ordering::Relaxed);
        result.map_err(|error| error.context(format!("cannot stop the DMA of {}", self.address)))
    }

    fn allow_dma(&self) -> Result<()> {
        self.backend.allow_dma().map_err(|error| error.context("cannot allow DMA"))?;
        self.runaway.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn pci_address(&self) -> Option<PciAddress> {
        Some(self.address)
    }

    fn pci_id(&self) -> Option<PciId> {
        self.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_outlives_a_drive_that_could_not_be_stopped() {
        for runaway in [false, true] {
            let (pin, memory) = (Arc::new(()), Arc::new(()));
            let parts: (Guard, Guard) = (Box::new(pin.clone()), Box::new(memory.clone()));
            drop(Hold { parts: Some(parts), runaway: Arc::new(runaway.into()) });
            assert_eq!([&pin, &memory].map(Arc::strong_count), [1 + usize::from(runaway); 2]);
        }
    }
}
