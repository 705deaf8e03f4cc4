//! Memory that the library owns and kernels use: the GPU's own, or the host's, pinned.

use std::{ops::Deref, sync::Arc};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Device, Shared};
use crate::{
    Result, error,
    nvme::{
        dma::{Capacity, Contiguity, DmaMemory, GPU_PAGE, Guard, HostMemory, Length, Memory, Peer},
        spec::PAGE,
        transport::Transport,
    },
    system,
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

    /// The same for a few words that no drive is given, and that so need no GPU page to themselves.
    pub fn small(device: &Arc<dyn Device>, length: Length) -> Result<Self> {
        let capacity = length.padded(PAGE)?;
        let Shared { address, guard } = device.allocate(capacity)?;
        let memory =
            Self { device: device.clone(), allocation: Arc::new(guard), address, length, capacity };
        memory.fill(0, length.0, 0).map(|()| memory)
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

    /// Allocates `length` bytes that each of `drives` can reach. Where one cannot, the error's kind
    /// is `Unsupported`.
    pub fn mapped<'a>(
        device: &Arc<dyn Device>,
        drives: impl IntoIterator<Item = &'a Arc<dyn Transport>>,
        length: Length,
        contiguity: Contiguity,
    ) -> Result<DmaMemory<Self>> {
        let (drives, info) = (Vec::from_iter(drives), device.info());
        if drives.iter().any(|drive| drive.crosses_pcie()) {
            info.check_peer_dma()?;
        }
        let memory = Self::new(device, length)?;
        let (holder, owner) = (info.pci_address.clone(), memory.allocation.clone());
        let own = device.clone();
        let exporter = Arc::new(move |address, capacity| own.export(address, capacity));
        // SAFETY: the range is inside the allocation, which `owner` keeps and nobody borrows. The
        // simulator's memory is mapped for the CPU.
        let peer = unsafe {
            Peer::new(memory.address, memory.capacity, info.is_simulator(), holder, exporter, owner)
        };
        let mappings = drives.iter().map(|drive| drive.map_peer(&peer, contiguity));
        Ok(DmaMemory { mappings: mappings.collect::<Result<_>>()?, memory: Arc::new(memory) })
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

impl Memory for DeviceMemory {
    fn address(&self) -> u64 {
        self.address
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        self.download(offset, to)
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.upload(offset, from)
    }
}

/// Host memory that a device's kernels can address.
pub struct PinnedMemory {
    host: Arc<HostMemory>,
    shared: Shared,
}

impl PinnedMemory {
    /// Allocates `length` zeroed bytes.
    pub fn new(device: &dyn Device, length: Length) -> Result<Self> {
        let capacity = length.padded(PAGE)?;
        system::check_memory(capacity)?;
        // Memory of our own is preferred: it has huge pages, and a reset of the GPU cannot unmap it.
        if device.info().registers_host_memory {
            return Self::pin(device, Arc::new(HostMemory::anonymous(capacity)?));
        }
        let (host, address) = device.allocate_host(capacity)?;
        Ok(Self { host: Arc::new(host), shared: Shared { address, guard: Box::new(()) } })
    }

    /// Pins memory that exists.
    pub fn pin(device: &dyn Device, host: Arc<HostMemory>) -> Result<Self> {
        Ok(Self { shared: device.share(&host)?, host })
    }

    /// The device's address of the first byte.
    pub fn device_address(&self) -> u64 {
        self.shared.address
    }
}

impl Deref for PinnedMemory {
    type Target = Arc<HostMemory>;

    fn deref(&self) -> &Self::Target {
        &self.host
    }
}

impl Memory for PinnedMemory {
    fn address(&self) -> u64 {
        self.device_address()
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        Memory::read(&*self.host, offset, to)
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        Memory::write(&*self.host, offset, from)
    }
}
