//! Memory that both a kernel and a drive use.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{Device, DeviceMemory, Placement, Shared, SharedPeerMemory, sys};
use crate::{
    Result,
    dma::{Contiguity, HostMemory, Length, Mapping},
    driver::Namespace,
    spec::PAGE,
};

enum Home {
    Gpu(DeviceMemory),
    Host(Arc<HostMemory>),
}

/// Zeroed memory, in the GPU or pinned in the host, that both can reach. The fields are in the
/// order in which they must end.
pub(super) struct DmaArea {
    _registration: Option<Shared>,
    /// Each member's view.
    pub mappings: Vec<Mapping>,
    home: Home,
    /// The GPU's address of it.
    pub address: u64,
}

impl DmaArea {
    pub fn new(
        device: &Arc<dyn Device>,
        namespace: &Namespace,
        placement: Placement,
        length: Length,
        contiguity: Contiguity,
    ) -> Result<Self> {
        if placement == Placement::Gpu {
            let SharedPeerMemory { mappings, memory } =
                SharedPeerMemory::new(device, namespace, length, contiguity)?;
            let address = memory.address();
            return Ok(Self { _registration: None, mappings, home: Home::Gpu(memory), address });
        }
        let region = namespace.allocate(length.padded(PAGE)?, contiguity)?;
        let shared = device.share(&region.memory)?;
        let (address, home) = (shared.address, Home::Host(region.memory));
        Ok(Self { _registration: Some(shared), mappings: region.mappings, home, address })
    }

    pub fn write<T: IntoBytes + Immutable>(&self, offset: u64, items: &[T]) -> Result<()> {
        match &self.home {
            Home::Gpu(memory) => return memory.upload(offset, items),
            Home::Host(memory) => memory.write(offset, items.as_bytes()),
        }
        Ok(())
    }

    pub fn clear(&self) -> Result<()> {
        match &self.home {
            Home::Gpu(memory) => return memory.fill(0, memory.length().0, 0),
            Home::Host(memory) => memory.fill(0, memory.bytes(), 0),
        }
        Ok(())
    }
}

/// Each member's page table of some memory, one after another, where a kernel can read it.
pub(super) struct PageTable {
    table: DeviceMemory,
    page_shift: u32,
}

impl PageTable {
    /// A kernel finds a member's table from `length`, so each has just the pages that cover that.
    pub fn new(device: &Arc<dyn Device>, mappings: &[Mapping], length: Length) -> Result<Self> {
        let page_shift = mappings.iter().map(Mapping::page_shift).min().unwrap_or(PAGE.ilog2());
        let offsets = || (0..length.0).step_by(1 << page_shift);
        let pages: Vec<_> =
            mappings.iter().flat_map(|view| offsets().map(|at| view.bus(at))).collect();
        Ok(Self { table: DeviceMemory::with(device, &pages)?, page_shift })
    }

    /// What a kernel needs to know of the memory that the table describes.
    pub fn describe(&self, data: u64, length: Length, owner: u32) -> sys::nvm_buffer {
        let (pages, page_shift) = (self.table.address(), self.page_shift);
        sys::nvm_buffer { data, bytes: length.0, pages, page_shift, owner }
    }
}

/// GPU memory that a kernel's requests may name. [`GpuQueues::buffer`](super::GpuQueues::buffer)
/// makes one. No command is in flight between launches, so it can be dropped at any such time.
pub struct Buffer {
    /// On the direct path. Declared first, so that the drive loses the memory before it is freed.
    _mapped: Option<(Vec<Mapping>, PageTable)>,
    memory: DeviceMemory,
    descriptor: sys::nvm_buffer,
}

impl Buffer {
    /// A buffer that `writer` writes itself, or without one, a buffer that kernels fill.
    pub(super) fn new(
        device: &Arc<dyn Device>,
        writer: Option<&Namespace>,
        length: Length,
        owner: u32,
    ) -> Result<Self> {
        let Some(namespace) = writer else {
            let memory = DeviceMemory::new(device, length)?;
            let data = memory.address();
            let descriptor = sys::nvm_buffer { data, bytes: length.0, owner, ..Default::default() };
            return Ok(Self { _mapped: None, memory, descriptor });
        };
        let SharedPeerMemory { mappings, memory } =
            SharedPeerMemory::new(device, namespace, length, Contiguity::Any)?;
        let table = PageTable::new(device, &mappings, length)?;
        let descriptor = table.describe(memory.address(), length, owner);
        Ok(Self { _mapped: Some((mappings, table)), memory, descriptor })
    }

    /// Its memory.
    pub fn memory(&self) -> &DeviceMemory {
        &self.memory
    }

    /// What a kernel takes as an `nvm::Buffer`.
    pub fn descriptor(&self) -> sys::nvm_buffer {
        self.descriptor
    }
}
