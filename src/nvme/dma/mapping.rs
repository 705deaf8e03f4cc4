//! Memory as a drive sees it.

use std::{any::Any, os::fd::OwnedFd, sync::Arc};

use super::{Capacity, Guard, HostMemory, Memory};
use crate::Result;

/// An address as the drive sees it. Never a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
pub struct BusAddr(pub u64);

/// Whether a mapping's pages should follow each other on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contiguity {
    /// They may be anywhere.
    Any,
    /// It is for rings. A transport does what it can, and the caller checks.
    Wanted,
}

/// A drive's access to some memory, which ends when this is dropped.
///
/// Its owner must first see to it that no command names the memory: drain, or stop the controller.
pub struct Mapping {
    pages: Vec<BusAddr>,
    page_shift: u32,
    page_mask: u64,
    _release: Guard,
}

impl Mapping {
    /// A mapping with one bus address for each 2^`page_shift` bytes.
    ///
    /// # Safety
    /// Until `release` is dropped, each address must lead to allocated memory that a drive may write.
    pub unsafe fn new(pages: Vec<BusAddr>, page_shift: u32, release: Guard) -> Self {
        Self { pages, page_shift, page_mask: (1 << page_shift) - 1, _release: release }
    }

    /// The bus address of each page.
    pub fn pages(&self) -> &[BusAddr] {
        &self.pages
    }

    /// A page is 2^`page_shift` bytes.
    pub fn page_shift(&self) -> u32 {
        self.page_shift
    }

    /// The mapped size.
    pub fn bytes(&self) -> u64 {
        (self.pages.len() as u64) << self.page_shift
    }

    /// The bus address of the byte at `offset`, which must be inside.
    #[inline]
    pub fn bus(&self, offset: u64) -> BusAddr {
        let page = self.pages[(offset >> self.page_shift) as usize];
        BusAddr(page.0 + (offset & self.page_mask))
    }

    /// Whether `length` bytes at `offset` follow each other on the bus.
    pub fn is_contiguous(&self, offset: u64, length: u64) -> bool {
        let first = (offset >> self.page_shift) as usize;
        let last = ((offset + length - 1) >> self.page_shift) as usize;
        self.pages[first..=last].windows(2).all(|two| two[0].0 + (1 << self.page_shift) == two[1].0)
    }
}

/// Memory that drives can reach: the host's or a GPU's, for one drive or for each of a volume's.
/// A mapping keeps the memory allocated for as long as it lasts.
pub struct DmaMemory<M: ?Sized = HostMemory> {
    /// Each drive's view.
    pub mappings: Vec<Mapping>,
    /// The view of the CPU or the GPU.
    pub memory: Arc<M>,
}

impl<M: Memory + 'static> DmaMemory<M> {
    /// The same, for a caller that takes memory of any kind.
    pub fn erased(self) -> DmaMemory<dyn Memory> {
        DmaMemory { mappings: self.mappings, memory: self.memory }
    }
}

/// Another device's memory, offered to a drive. Both ends are aligned to a GPU page.
#[derive(Clone)]
pub struct Peer {
    address: u64,
    capacity: Capacity,
    cpu_visible: bool,
    /// The PCI address of the device that holds it. The CPU simulator's memory is in none.
    pub device: Option<String>,
    exporter: Exporter,
    owner: Arc<dyn Any + Send + Sync>,
}

/// Makes a dma-buf of a device's memory, from its address and its size.
pub type Exporter = Arc<dyn Fn(u64, Capacity) -> Result<OwnedFd> + Send + Sync>;

impl Peer {
    /// # Safety
    /// `capacity` bytes at `address` must be a device's memory that nothing refers to, and must stay
    /// allocated while `owner` lives. With `cpu_visible` they must be mapped for the CPU there too.
    pub(crate) unsafe fn new(
        address: u64,
        capacity: Capacity,
        cpu_visible: bool,
        device: Option<String>,
        exporter: Exporter,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { address, capacity, cpu_visible, device, exporter, owner }
    }

    /// Its address in its device's address space.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// Whether the CPU can use that address too, as under the CPU simulator.
    pub fn is_cpu_visible(&self) -> bool {
        self.cpu_visible
    }

    /// A new dma-buf of it.
    pub fn export(&self) -> Result<OwnedFd> {
        (self.exporter)(self.address, self.capacity)
    }

    /// What keeps it allocated.
    pub fn owner(&self) -> Arc<dyn Any + Send + Sync> {
        self.owner.clone()
    }
}
