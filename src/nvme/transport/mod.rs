//! How the driver reaches a controller. Code above this trait asks what a drive can do, and
//! not what kind it is.

mod pcie;
pub mod shared;
mod soft;

use std::{
    fmt,
    sync::{Arc, atomic::AtomicU32},
};

pub use pcie::{LentFile, PcieTransport};
pub use soft::SoftTransport;

use crate::{
    Error, Result,
    nvme::dma::{Capacity, Contiguity, DmaMemory, HostMemory, Mapping, Peer},
    system::{PciAddress, PciId},
};

/// What is behind a transport. Every result names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriveKind {
    /// A controller on the PCIe bus.
    Pcie,
    /// The software controller over a file or block device.
    File,
    /// The software controller over memory.
    Emu,
    /// A controller whose I/O queues a GPU kernel serves.
    EmuGpu,
}

impl fmt::Display for DriveKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pcie => "pcie",
            Self::File => "file",
            Self::Emu => "emu",
            Self::EmuGpu => "emu-gpu",
        })
    }
}

/// How a GPU can ring the doorbells. The memory starts at the admin queue's.
#[derive(Clone)]
pub enum Doorbells {
    /// They are device registers, mapped here.
    Mmio(Arc<HostMemory>),
    /// They are memory that the controller polls.
    Memory(Arc<HostMemory>),
    /// Only [`Transport::write32`] reaches them, so a CPU thread must relay.
    Relayed,
}

/// Registers and DMA memory of one controller.
pub trait Transport: Send + Sync {
    /// The kind of drive, for reports.
    fn kind(&self) -> DriveKind;

    /// Whether its DMA crosses a PCIe bus, on which a transfer can be lost without an error.
    fn crosses_pcie(&self) -> bool {
        self.kind() == DriveKind::Pcie
    }

    /// Whether it can write the memory of a real GPU, given GPUDirect RDMA.
    fn writes_gpu_memory(&self) -> bool {
        self.crosses_pcie()
    }

    /// The kernel's interface by which it last pinned GPU memory, if it has: nv-p2p or dma-buf.
    fn gpu_pins(&self) -> Option<&'static str> {
        None
    }

    /// The server that owns the controller's admin queue and resets, if this process does not.
    fn server(&self) -> Option<&shared::Client> {
        None
    }

    /// A file by which a client can pin memory and ring doorbells. A software controller needs none.
    fn lend(&self) -> Result<Option<LentFile>> {
        Ok(None)
    }

    /// Reads a register. A controller that is gone reads all ones.
    fn read32(&self, offset: u64) -> u32;

    /// Writes a register or doorbell, after every store that the caller has made to DMA memory.
    ///
    /// # Safety
    /// The drive will use whatever memory the registers, and the SQEs that a doorbell announces, name.
    unsafe fn write32(&self, offset: u64, value: u32);

    /// Where the registers end. A doorbell past that cannot be rung.
    fn register_bytes(&self) -> u64 {
        u64::MAX
    }

    /// The doorbells, for a GPU.
    fn doorbells(&self) -> Doorbells;

    /// While this is not zero, a plain store to a doorbell would wake nobody, and the CPU should use
    /// [`Transport::write32`].
    fn sleepers(&self) -> Arc<AtomicU32> {
        Arc::default()
    }

    /// Zeroed host memory that the controller can read and write.
    fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory>;

    /// Lets it also reach the first `capacity` of what another controller's `allocate` gave.
    fn map_host(&self, _: &Arc<HostMemory>, _: Capacity, _: Contiguity) -> Result<Mapping> {
        Err(crate::error!(Unsupported, "this controller cannot share memory with another"))
    }

    /// Lets the controller read and write a GPU's memory.
    fn map_peer(&self, peer: &Peer, contiguity: Contiguity) -> Result<Mapping>;

    /// Ends all DMA without the controller's help. If this fails, mapped memory is never freed.
    fn stop_dma(&self) -> Result<()>;

    /// Lets a controller that has just been reset do DMA, at first or after `stop_dma`.
    fn allow_dma(&self) -> Result<()> {
        Ok(())
    }

    /// Where the controller is, if it is on this machine's PCIe bus.
    fn pci_address(&self) -> Option<PciAddress> {
        None
    }

    /// Its vendor and device, by which quirks are found.
    fn pci_id(&self) -> Option<PciId> {
        None
    }

    /// I/O commands are about to be submitted. Calls nest, and each needs its `end_io`.
    fn begin_io(&self) -> Result<()> {
        Ok(())
    }

    /// The commands that `begin_io` announced have completed, or never will.
    fn end_io(&self) -> Result<()> {
        Ok(())
    }

    /// Adds to a failure what the transport knows of its cause, which NVMe has no way to say.
    fn explain(&self, error: Error) -> Error {
        error
    }

    /// What has moved a software controller's data so far.
    fn engine(&self) -> Option<String> {
        None
    }

    /// How many queues keep the controller busy.
    fn useful_queues(&self) -> u32 {
        16
    }
}
