//! The memory behind `nvm::pread`, and behind an array's reads in place.

use std::sync::Arc;

use super::pins::{PageTier, ZoneMap};
use crate::{
    Result,
    cuda::DeviceMemory,
    file::ZONE,
    nvme::{dma::Length, spec::PAGE},
    queue::{Buffer, GpuQueues, sys},
};

const _: () = assert!(ZONE == 1 << sys::NVM_ZONE_SHIFT);

/// The slots of `nvm::pread` together. They set how many of its commands can be in flight.
const SLOTS_BYTES: u64 = 4 << 20;

/// What a set of queues' `nvm_byte_access` names.
pub struct ByteAccess {
    pub zone_map: Option<ZoneMap>,
    _slots: Option<(Buffer, DeviceMemory)>,
}

impl ByteAccess {
    /// Lets the kernels of `queues` read in place what `tier` pins, and with `has_pread` call that.
    pub fn new(
        queues: &mut GpuQueues,
        tier: Option<&Arc<PageTier>>,
        has_pread: bool,
    ) -> Result<Self> {
        let (device, slot_bytes) = (queues.device(), queues.volume().block_bytes().max(PAGE));
        let zone_map = tier.map(|tier| tier.map_for(device)).transpose()?;
        let locks = || DeviceMemory::small(device, Length(4 * SLOTS_BYTES / slot_bytes));
        let slots = has_pread.then(|| Result::Ok((queues.buffer(Length(SLOTS_BYTES))?, locks()?)));
        let slots = slots.transpose()?;
        queues.set_access(sys::nvm_byte_access {
            bytes: queues.volume().bytes(),
            file: tier.map(|tier| tier.current()).transpose()?.map_or(0, |view| view.address),
            zones: zone_map.as_ref().map_or(0, |map| map.address()),
            locks: slots.as_ref().map_or(0, |(_, locks)| locks.address()),
            slots: slots.as_ref().map(|(slots, _)| slots.descriptor()).unwrap_or_default(),
            slot_bytes: slot_bytes as u32,
            slot_mask: (SLOTS_BYTES / slot_bytes - 1) as u32,
        })?;
        Ok(Self { zone_map, _slots: slots })
    }
}
