//! Drives that need more than the specification asks for.
//!
//! What suits every drive is not here: the admin queue is one whole page, PRP lists are aligned to
//! 512 bytes, SGLs are never used, and the list of active namespaces is optional. Limits on DMA
//! addresses are the helper module's, in `kmod/driver.c`.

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
    /// The entries of its queues, if it reports one.
    pub unreported_entries: Option<u32>,
    /// A command is slow if it crosses a multiple of the largest transfer.
    pub has_internal_stripes: bool,
    /// It may never report that a shutdown is complete.
    pub silent_shutdown: bool,
    /// Why we cannot drive it.
    pub refusal: Option<&'static str>,
}

const NONE: Quirks = Quirks {
    before_start: Duration::ZERO,
    after_disable: Duration::ZERO,
    after_create: Duration::ZERO,
    unreported_entries: None,
    has_internal_stripes: false,
    silent_shutdown: false,
    refusal: None,
};
const STRIPED: Quirks = Quirks { has_internal_stripes: true, ..NONE };
const SLOW_TO_START: Quirks = Quirks { before_start: Duration::from_secs(2), ..STRIPED };
const SLOW_TO_SETTLE: Quirks = Quirks { after_disable: Duration::from_millis(2500), ..NONE };
const PM1725: Quirks = Quirks { unreported_entries: Some(64), ..SLOW_TO_SETTLE };

const TABLE: &[(PciId, Quirks)] = &[
    // Apple T2
    (
        PciId(0x106b, 0x2005),
        Quirks { refusal: Some("its commands take 128 bytes, not 64"), ..NONE },
    ),
    // Samsung
    (PciId(0x144d, 0xa821), PM1725),
    (PciId(0x144d, 0xa822), PM1725),
    (PciId(0x144d, 0xa826), SLOW_TO_SETTLE),
    // VMware
    (PciId(0x15ad, 0x07f0), Quirks { silent_shutdown: true, ..NONE }),
    // Seagate
    (PciId(0x1bb1, 0x0100), SLOW_TO_SETTLE),
    // HGST
    (PciId(0x1c58, 0x0003), SLOW_TO_SETTLE),
    (PciId(0x1c58, 0x0023), SLOW_TO_SETTLE),
    // Memblaze
    (PciId(0x1c5f, 0x0540), SLOW_TO_SETTLE),
    // Intel
    (PciId(0x8086, 0x0953), SLOW_TO_START),
    (PciId(0x8086, 0x0a53), SLOW_TO_START),
    (PciId(0x8086, 0x0a54), SLOW_TO_START),
    (PciId(0x8086, 0x0a55), STRIPED),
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
    use super::*;

    #[test]
    fn the_helper_module_waits_for_the_same_drives() {
        let source = include_str!("../../../kmod/dma.c");
        let slow = TABLE.iter().filter(|(_, quirks)| !quirks.after_disable.is_zero());
        for (PciId(vendor, device), _) in slow.clone() {
            assert!(source.contains(&format!("PCI_DEVICE({vendor:#06x}, {device:#06x})")));
        }
        assert_eq!(source.matches("PCI_DEVICE(").count(), slow.count());
    }
}
