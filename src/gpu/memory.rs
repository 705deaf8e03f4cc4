//! GPU memory that the library owns.

use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Device;
use crate::{
    Result,
    dma::{Capacity, GPU_PAGE, Guard, Length, Peer},
    error,
};

/// Zeroed memory on a device. This is the one place that rounds to GPU pages: both ends are
/// aligned, so pinning it pins nothing of anyone else's. Copies see the length, never the padding.
pub struct DeviceMemory {
    device: Arc<dyn Device>,
    allocation: Arc<Guard>,
    address: u64,
    length: Length,
    capacity: Capacity,
}

impl DeviceMemory {
    /// Allocates `length` bytes.
    pub fn new(device: &Arc<dyn Device>, length: Length) -> Result<Self> {
        let capacity = length.padded(GPU_PAGE)?;
        // The allocator promises no alignment, and packs small allocations into one page.
        let raw = device.allocate(Length(capacity.bytes() + GPU_PAGE).padded(GPU_PAGE)?)?;
        let (allocation, address) = (Arc::new(raw.guard), raw.address.next_multiple_of(GPU_PAGE));
        let memory = Self { device: device.clone(), allocation, address, length, capacity };
        memory.fill(0, length.0, 0)?;
        Ok(memory)
    }

    /// Allocates a copy of `items`.
    pub fn with<T: IntoBytes + Immutable>(device: &Arc<dyn Device>, items: &[T]) -> Result<Self> {
        let memory = Self::new(device, Length(size_of_val(items) as u64))?;
        memory.upload(0, items)?;
        Ok(memory)
    }

    /// The device's address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn length(&self) -> Length {
        self.length
    }

    /// What a transport needs to map it.
    pub(super) fn as_peer(&self) -> Peer {
        let (cpu_visible, owner) = (self.device.info().is_host(), self.allocation.clone());
        let device = self.device.info().pci_address.clone();
        Peer { address: self.address, capacity: self.capacity, cpu_visible, device, owner }
    }

    fn check(&self, offset: u64, length: u64) -> Result<u64> {
        if offset.checked_add(length).is_some_and(|end| end <= self.length.0) {
            return Ok(self.address + offset);
        }
        let size = self.length.0;
        Err(error!(Invalid, "{length} bytes at {offset} do not fit GPU memory of {size} bytes"))
    }

    /// Copies `from` in at byte `offset`.
    pub fn upload<T: IntoBytes + Immutable + ?Sized>(&self, offset: u64, from: &T) -> Result<()> {
        let address = self.check(offset, size_of_val(from) as u64)?;
        // SAFETY: the range was just checked.
        unsafe { self.device.upload(address, from.as_bytes()) }
    }

    /// Fills `to` from byte `offset`.
    pub fn download<T: IntoBytes + FromBytes + ?Sized>(
        &self,
        offset: u64,
        to: &mut T,
    ) -> Result<()> {
        let address = self.check(offset, size_of_val(to) as u64)?;
        // SAFETY: the range was just checked.
        unsafe { self.device.download(address, to.as_mut_bytes()) }
    }

    /// Copies out `count` items from byte `offset`.
    pub fn to_vec<T: IntoBytes + FromBytes>(&self, offset: u64, count: usize) -> Result<Vec<T>> {
        let mut items: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(count).collect();
        self.download(offset, &mut items[..])?;
        Ok(items)
    }

    /// Sets `length` bytes at `offset` to `byte`.
    pub fn fill(&self, offset: u64, length: u64, byte: u8) -> Result<()> {
        let address = self.check(offset, length)?;
        // SAFETY: the range was just checked.
        unsafe { self.device.fill(address, length, byte) }
    }
}
