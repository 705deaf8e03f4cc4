//! Memory as a drive sees it.

use std::{any::Any, sync::Arc};

use super::{Capacity, HostMemory};

/// An address as the drive sees it. Never a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
pub struct BusAddr(pub u64);

/// Something that is held only for what dropping it does.
pub type Guard = Box<dyn Any + Send + Sync>;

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
    pub fn new(pages: Vec<BusAddr>, page_shift: u32, release: Guard) -> Self {
        Self { pages, page_shift, page_mask: (1 << page_shift) - 1, _release: release }
    }

    /// A mapping of nothing, for commands that move no data.
    pub fn empty() -> Self {
        Self::new(Vec::new(), 0, Box::new(()))
    }

    /// The page table.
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

/// Host memory that a drive can reach.
pub struct Region {
    /// The drive's view. Declared first, so that it ends before the memory does.
    pub mapping: Mapping,
    /// The CPU's view.
    pub memory: Arc<HostMemory>,
}

/// Another device's memory, offered to a drive. Both ends are aligned to a GPU page.
#[derive(Clone)]
pub struct Peer {
    /// Its address in that device's address space.
    pub address: u64,
    /// Its size.
    pub capacity: Capacity,
    /// Whether the CPU can use that address too, as in the host build.
    pub cpu_visible: bool,
    /// The PCI address of the device that holds it. The host build's memory is in none.
    pub device: Option<String>,
    /// Keeps it allocated.
    pub owner: Arc<dyn Any + Send + Sync>,
}
