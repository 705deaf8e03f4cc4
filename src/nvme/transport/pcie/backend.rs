//! What the helper module and VFIO have in common.

use std::{fs::File, io};

use memmap2::{Advice, MmapOptions};

use crate::{
    Error, Result, error,
    nvme::{
        dma::{BusAddr, Capacity, Guard, HostMemory, Peer},
        spec::registers::DOORBELLS,
    },
    system::{Machine, PciDevice},
    units::Bytes,
};

/// Room for every doorbell of any real drive. BAR0 may go on, with a memory buffer.
const MOST_REGISTER_BYTES: u64 = 4 << 20;

/// The kernel's side of an open drive: the helper module or VFIO.
pub(super) trait DmaBackend: Send + Sync {
    /// Pins whole pages of this process, and maps them for the drive.
    fn pin_host(&self, address: u64, capacity: Capacity) -> Result<Pinned>;

    /// The same for memory in a GPU's BAR.
    fn pin_gpu(&self, peer: &Peer) -> Result<Pinned>;

    /// As for [`Transport::gpu_pins`](super::Transport::gpu_pins).
    fn gpu_pins(&self) -> Option<&'static str> {
        None
    }

    /// Whether an IOMMU makes every host pin contiguous on the bus.
    fn translates(&self) -> bool;

    fn stop_dma(&self) -> Result<()>;

    fn allow_dma(&self) -> Result<()>;

    /// A further file of the drive, for another process.
    fn lend(&self) -> Result<File> {
        Err(error!(Unsupported, "VFIO gives a drive to one process")
            .with_help("`nvm-ctl bind` gives it to the helper module, which can share it"))
    }
}

/// Memory that a drive can reach until `release` is dropped.
pub(super) struct Pinned {
    pub(super) pages: Vec<BusAddr>,
    pub(super) page_shift: u32,
    pub(super) release: Guard,
}

/// A drive that has just been opened.
pub(super) struct OpenDevice {
    pub(super) device: PciDevice,
    pub(super) registers: HostMemory,
    /// A mapping of their own, in the form that CUDA accepts.
    pub(super) doorbells: Option<HostMemory>,
    pub(super) backend: Box<dyn DmaBackend>,
}

pub(super) fn map_registers(file: &File, offset: u64, bytes: u64) -> io::Result<HostMemory> {
    let map = MmapOptions::new().offset(offset).len(bytes as usize).map_raw(file)?;
    // A child that had them would keep the drive open.
    let _ = map.advise(Advice::DontFork);
    Ok(HostMemory::from_map(map))
}

/// How much of a BAR0 of this size to map.
pub(super) fn register_bytes(bar_bytes: u64) -> Result<u64> {
    if bar_bytes <= DOORBELLS {
        return Err(error!(Controller, "its BAR0 of {} has no doorbells", Bytes(bar_bytes)));
    }
    Ok(bar_bytes.min(MOST_REGISTER_BYTES))
}

pub(super) fn over_memlock() -> Error {
    let limit = Machine::this().memlock_limit();
    let limit = limit.map(|limit| format!(" of {}", Bytes(limit))).unwrap_or_default();
    error!(OutOfMemory, "that would pass the memlock limit{limit}")
        .with_help("raise it with `ulimit -l unlimited`, or grant CAP_IPC_LOCK")
}
