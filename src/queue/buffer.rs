//! GPU memory that a kernel's requests may name.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::sys;
use crate::{
    Result,
    cuda::{Device, DeviceMemory},
    nvme::{
        dma::{Contiguity, DmaMemory, GPU_PAGE, Length, Memory},
        spec::PAGE,
        volume::Volume,
    },
};

/// DMA memory, and a page table by which kernels find its bus addresses.
pub struct Described<M: ?Sized> {
    pub dma: DmaMemory<M>,
    pub descriptor: sys::nvm_buffer,
    _table: Option<DeviceMemory>,
}

impl<M: Memory + ?Sized> Described<M> {
    /// Memory with no mappings needs no table.
    ///
    /// A C program names a buffer by a copy of its descriptor, and addresses are reused. So a serial
    /// number goes into the descriptor too: in place of the table, or as the table's offset.
    pub fn new(
        device: &Arc<dyn Device>,
        dma: DmaMemory<M>,
        length: Length,
        owner: u32,
    ) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let (data, serial) = (dma.memory.address(), SERIALS.fetch_add(1, Relaxed));
        let page_shift =
            dma.mappings.iter().map(|view| view.page_shift()).min().unwrap_or(PAGE.ilog2());
        let mut descriptor =
            sys::nvm_buffer { data, bytes: length.0, pages: serial, page_shift, owner };
        if dma.mappings.is_empty() {
            return Ok(Self { dma, descriptor, _table: None });
        }
        // A kernel finds a member's table from `length`, so each has just the pages that cover that.
        let offsets = || (0..length.0).step_by(1 << page_shift);
        let pages: Vec<_> =
            dma.mappings.iter().flat_map(|view| offsets().map(|at| view.bus(at))).collect();
        let start = serial * 8 % GPU_PAGE;
        let table = DeviceMemory::new(device, Length(start + size_of_val(&pages[..]) as u64))?;
        table.upload(start, &pages[..])?;
        descriptor.pages = table.address() + start;
        Ok(Self { dma, descriptor, _table: Some(table) })
    }
}

/// Zeroed GPU memory for one set of queues. No command is in flight between launches, so it can be
/// dropped at any such time.
pub struct Buffer(Described<DeviceMemory>);

impl Buffer {
    /// A buffer that `writer` writes itself, or without one, a buffer that kernels fill.
    pub(super) fn new(
        device: &Arc<dyn Device>,
        writer: Option<&Volume>,
        length: Length,
        owner: u32,
    ) -> Result<Self> {
        let drives = writer.into_iter().flat_map(Volume::transports);
        let dma = DeviceMemory::mapped(device, drives, length, Contiguity::Any)?;
        Described::new(device, dma, length, owner).map(Self)
    }

    /// Its memory.
    pub fn memory(&self) -> &DeviceMemory {
        &self.0.dma.memory
    }

    /// What a kernel takes as an `nvm::Buffer`.
    pub fn descriptor(&self) -> sys::nvm_buffer {
        self.0.descriptor
    }
}
