//! Memory that both a kernel and a drive use.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{Device, DeviceMemory, PeerMemory, Placement, Shared, sys};
use crate::{
    Result,
    dma::{Contiguity, HostMemory, Length, Mapping},
    spec::PAGE,
    transport::Transport,
};

enum Home {
    Gpu(DeviceMemory),
    Host(Arc<HostMemory>),
}

/// Zeroed memory, in the GPU or pinned in the host, that both can reach. The fields are in the
/// order in which they must end.
pub(super) struct DmaArea {
    _registration: Option<Shared>,
    pub mapping: Mapping,
    home: Home,
    /// The GPU's address of it.
    pub address: u64,
}

impl DmaArea {
    pub fn new(
        device: &Arc<dyn Device>,
        transport: &dyn Transport,
        placement: Placement,
        length: Length,
        contiguity: Contiguity,
    ) -> Result<Self> {
        if placement == Placement::Gpu {
            let PeerMemory { mapping, memory } =
                PeerMemory::new(device, transport, length, contiguity)?;
            let address = memory.address();
            return Ok(Self { _registration: None, mapping, home: Home::Gpu(memory), address });
        }
        let region = transport.allocate(length.padded(PAGE)?, contiguity)?;
        let shared = device.share(&region.memory)?;
        let (address, home) = (shared.address, Home::Host(region.memory));
        Ok(Self { _registration: Some(shared), mapping: region.mapping, home, address })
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

/// A mapping's page table, where a kernel can read it.
pub(super) struct PageTable {
    table: DeviceMemory,
    page_shift: u32,
}

impl PageTable {
    pub fn new(device: &Arc<dyn Device>, mapping: &Mapping) -> Result<Self> {
        Ok(Self {
            table: DeviceMemory::with(device, mapping.pages())?,
            page_shift: mapping.page_shift(),
        })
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
    _mapped: Option<(Mapping, PageTable)>,
    memory: DeviceMemory,
    descriptor: sys::nvm_buffer,
}

impl Buffer {
    /// A buffer that `transport` writes itself, or without one, a buffer that kernels fill.
    pub(super) fn new(
        device: &Arc<dyn Device>,
        transport: Option<&dyn Transport>,
        length: Length,
        owner: u32,
    ) -> Result<Self> {
        let Some(transport) = transport else {
            let memory = DeviceMemory::new(device, length)?;
            let data = memory.address();
            let descriptor = sys::nvm_buffer { data, bytes: length.0, owner, ..Default::default() };
            return Ok(Self { _mapped: None, memory, descriptor });
        };
        let PeerMemory { mapping, memory } =
            PeerMemory::new(device, transport, length, Contiguity::Any)?;
        let table = PageTable::new(device, &mapping)?;
        let descriptor = table.describe(memory.address(), length, owner);
        Ok(Self { _mapped: Some((mapping, table)), memory, descriptor })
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
