//! Drives that need more than the specification asks for.
//!
//! What suits every drive is not here: the admin queue is one whole page, PRP lists are aligned to
//! 512 bytes, SGLs are never used, and the list of active namespaces is optional.

use std::time::Duration;

use crate::system::PciId;

/// How a drive departs from the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quirks {
    /// How long to wait before first touching it, since opening may have reset the function.
    pub before_start: Duration,
    /// How long to leave its registers alone after clearing CC.EN.
    pub after_disable: Duration,
    /// How long to wait after creating a queue.
    pub after_create: Duration,
    /// It may never report that a shutdown is complete.
    pub silent_shutdown: bool,
    /// Why we cannot drive it.
    pub refusal: Option<&'static str>,
}

const NONE: Quirks = Quirks {
    before_start: Duration::ZERO,
    after_disable: Duration::ZERO,
    after_create: Duration::ZERO,
    silent_shutdown: false,
    refusal: None,
};
const SLOW_TO_START: Quirks = Quirks { before_start: Duration::from_secs(2), ..NONE };
const SLOW_TO_SETTLE: Quirks = Quirks { after_disable: Duration::from_millis(2500), ..NONE };

const TABLE: &[(PciId, Quirks)] = &[
    // Apple T2
    (
        PciId(0x106b, 0x2005),
        Quirks { refusal: Some("its commands take 128 bytes, not 64"), ..NONE },
    ),
    // Samsung
    (PciId(0x144d, 0xa821), SLOW_TO_SETTLE),
    (PciId(0x144d, 0xa822), SLOW_TO_SETTLE),
    (PciId(0x144d, 0xa826), SLOW_TO_SETTLE),
    // VMware
    (PciId(0x15ad, 0x07f0), Quirks { silent_shutdown: true, ..NONE }),
    // HGST
    (PciId(0x1c58, 0x0003), SLOW_TO_SETTLE),
    // Memblaze
    (PciId(0x1c5f, 0x0540), SLOW_TO_SETTLE),
    // Intel
    (PciId(0x8086, 0x0953), SLOW_TO_START),
    (PciId(0x8086, 0x0a53), SLOW_TO_START),
    (PciId(0x8086, 0x0a54), SLOW_TO_START),
    // VirtualBox
    (PciId(0x80ee, 0x4e56), Quirks { after_create: Duration::from_micros(100), ..NONE }),
];

impl Quirks {
    /// The quirks of the drive with this id. A software controller has neither.
    pub fn of(id: Option<PciId>) -> Self {
        TABLE.iter().find(|(known, _)| Some(*known) == id).map_or(NONE, |(_, quirks)| *quirks)
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Instant};

    use super::*;
    use crate::{
        Result,
        dma::{Capacity, Contiguity, DmaMemory, Mapping, Peer},
        driver::Controller,
        soft::{EmuConfig, Workers},
        transport::{Doorbells, DriveKind, SoftTransport, Transport},
    };

    /// The software controller, with a real drive's id and a BAR0 of this size.
    struct Disguised(Arc<SoftTransport>, PciId, u64);

    impl Transport for Disguised {
        fn kind(&self) -> DriveKind {
            self.0.kind()
        }
        fn read32(&self, offset: u64) -> u32 {
            self.0.read32(offset)
        }
        unsafe fn write32(&self, offset: u64, value: u32) {
            // SAFETY: the caller's promise.
            unsafe { self.0.write32(offset, value) };
        }
        fn doorbells(&self) -> Doorbells {
            self.0.doorbells()
        }
        fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory> {
            self.0.allocate(capacity, contiguity)
        }
        fn map_peer(&self, peer: &Peer, contiguity: Contiguity) -> Result<Mapping> {
            self.0.map_peer(peer, contiguity)
        }
        fn stop_dma(&self) -> Result<()> {
            self.0.stop_dma()
        }
        fn pci_id(&self) -> Option<PciId> {
            Some(self.1)
        }
        fn register_bytes(&self) -> u64 {
            self.2
        }
    }

    fn open(id: PciId, register_bytes: u64) -> Result<Arc<Controller>> {
        let config = EmuConfig::parse("dstrd=2,queues=64")?;
        let soft = SoftTransport::new(
            DriveKind::Emu,
            config.shape.clone(),
            Box::new(Workers::emulate(config, 1)?),
        );
        Controller::open("drive", Arc::new(Disguised(soft, id, register_bytes)))
    }

    #[test]
    fn bring_up_follows_the_table() {
        let refusal = open(PciId(0x106b, 0x2005), 0x4000).err().unwrap();
        assert!(refusal.message().contains("128 bytes"));
        let (samsung, start) = (open(PciId(0x144d, 0xa822), 0x4000).unwrap(), Instant::now());
        samsung.halt().unwrap();
        assert!(start.elapsed() >= SLOW_TO_SETTLE.after_disable);
    }

    #[test]
    fn queues_whose_doorbells_lie_outside_the_bar_are_not_used() {
        assert_eq!(open(PciId(1, 1), 0x1000 + 4 * 32).unwrap().queue_pairs(), 3);
        assert!(open(PciId(1, 1), 0x1000 + 32).is_err());
    }

    #[test]
    fn the_helper_module_waits_for_the_same_drives() {
        let source = include_str!("../../kmod/dma.c");
        let slow = TABLE.iter().filter(|(_, quirks)| !quirks.after_disable.is_zero());
        for (PciId(vendor, device), _) in slow.clone() {
            assert!(source.contains(&format!("PCI_DEVICE({vendor:#06x}, {device:#06x})")));
        }
        assert_eq!(source.matches("PCI_DEVICE(").count(), slow.count());
    }
}
