//! How kernels read bytes with no buffer of the caller's: pinned pages, and the slots of `nvm::pread`.

use std::{ops::Range, sync::Arc};

use crate::{
    Result,
    cuda::{Device, DeviceMemory},
    file::{Pinner, Pins, ZONE, ZoneMap},
    nvme::{
        dma::{Guard, HostMemory, Length},
        spec::PAGE,
    },
    queue::{Buffer, GpuQueues, sys},
};

const _: () = assert!(ZONE == 1 << sys::NVM_ZONE_SHIFT);

/// The slots of `nvm::pread` together. They set how many of its commands can be in flight.
const SLOTS_BYTES: u64 = 4 << 20;

struct GpuPinner(Arc<dyn Device>);

impl Pinner for GpuPinner {
    fn pin(&self, mapping: &Arc<HostMemory>, bytes: Range<u64>) -> Result<Guard> {
        self.0.pin_in_place(mapping, bytes)
    }
}

/// The way to pin files for `device`.
pub fn pinner(device: &Arc<dyn Device>) -> Arc<dyn Pinner> {
    Arc::new(GpuPinner(device.clone()))
}

/// One byte for each zone, in a GPU's memory: 1 if kernels may read the zone in place.
struct GpuZoneMap(DeviceMemory);

impl ZoneMap for GpuZoneMap {
    fn mark(&self, zones: &Range<u64>, is_pinned: bool) -> Result<()> {
        self.0.fill(zones.start, zones.end - zones.start, is_pinned.into())
    }
}

/// A GPU's map of a drive's pinned zones, which is kept up to date for as long as this lives.
#[derive(Default)]
pub struct PinnedZones {
    /// The GPU's address of the map, or 0 if nothing can be pinned.
    pub address: u64,
    _map: Option<Arc<dyn ZoneMap>>,
}

impl PinnedZones {
    pub fn new(device: &Arc<dyn Device>, pins: Option<&Pins>) -> Result<Self> {
        let Some(pins) = pins else { return Ok(Self::default()) };
        let memory = DeviceMemory::small(device, Length(pins.zone_count()))?;
        let address = memory.address();
        let map: Arc<dyn ZoneMap> = Arc::new(GpuZoneMap(memory));
        pins.add_map(&map)?;
        Ok(Self { address, _map: Some(map) })
    }
}

/// The memory that a set of queues' `nvm_byte_access` names.
#[derive(Default)]
pub struct ByteAccess {
    pub zones: PinnedZones,
    _slots: Option<Buffer>,
    _slot_locks: Option<DeviceMemory>,
}

impl ByteAccess {
    /// Lets the kernels of `queues` read `pins` in place, and with `has_pread` call `nvm::pread`.
    pub fn new(queues: &mut GpuQueues, pins: Option<&Pins>, has_pread: bool) -> Result<Self> {
        let (device, slot_bytes) = (queues.device(), queues.volume().block_bytes().max(PAGE));
        let mut own = Self { zones: PinnedZones::new(device, pins)?, ..Self::default() };
        let mut access = sys::nvm_byte_access {
            file: pins.map_or(0, Pins::address),
            zones: own.zones.address,
            bytes: queues.volume().bytes(),
            slot_bytes: slot_bytes as u32,
            slot_mask: (SLOTS_BYTES / slot_bytes - 1) as u32,
            ..Default::default()
        };
        if has_pread {
            access.slots = own._slots.insert(queues.buffer(Length(SLOTS_BYTES))?).descriptor();
            let locks = DeviceMemory::small(device, Length(4 * SLOTS_BYTES / slot_bytes))?;
            access.locks = own._slot_locks.insert(locks).address();
        }
        queues.set_access(access).map(|()| own)
    }
}
