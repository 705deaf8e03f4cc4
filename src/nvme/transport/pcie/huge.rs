//! Memory for rings where no IOMMU makes it contiguous: huge pages, checked after pinning.

use memmap2::{Advice, MmapOptions};

use crate::{
    Result,
    nvme::dma::{Capacity, DmaMemory, HostMemory, Length},
};

const HUGE_PAGE: u64 = 2 << 20;

/// Pages from the pool that the administrator has set aside, if it has enough.
fn reserved(capacity: Capacity) -> Option<HostMemory> {
    let mut options = MmapOptions::new();
    let map = options.len(capacity.bytes() as usize).huge(Some(HUGE_PAGE.ilog2() as u8));
    let map = map.map_anon().ok()?;
    // After a fork, copy-on-write would move our pages from under the drive.
    let _ = map.advise(Advice::DontFork);
    Some(HostMemory::from_map(map.into()))
}

/// Tries transparent huge pages, and then reserved ones. With neither, the result is scattered.
pub fn allocate(
    capacity: Capacity,
    pin: impl Fn(HostMemory) -> Result<DmaMemory>,
) -> Result<DmaMemory> {
    let (bytes, whole) = (capacity.bytes(), Length(capacity.bytes()).padded(HUGE_PAGE)?);
    let region = pin(HostMemory::anonymous(whole)?)?;
    let mut starts = (0..bytes).step_by(HUGE_PAGE as usize);
    if starts.all(|start| region.mappings[0].is_contiguous(start, HUGE_PAGE.min(bytes - start))) {
        return Ok(region);
    }
    let Some(memory) = reserved(whole) else { return Ok(region) };
    // First, so that both do not count against the memlock limit.
    drop(region);
    pin(memory)
}
