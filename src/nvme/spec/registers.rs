//! The controller's registers.

use std::time::Duration;

/// Capabilities, 64 bits.
pub const CAP: u64 = 0x00;
/// Version.
pub const VS: u64 = 0x08;
/// Controller configuration.
pub const CC: u64 = 0x14;
/// Controller status.
pub const CSTS: u64 = 0x1c;
/// Admin queue sizes.
pub const AQA: u64 = 0x24;
/// Admin submission queue address, 64 bits.
pub const ASQ: u64 = 0x28;
/// Admin completion queue address, 64 bits.
pub const ACQ: u64 = 0x30;
/// Ready timeouts, from NVMe 2.0.
pub const CRTO: u64 = 0x68;
/// The first doorbell.
pub const DOORBELLS: u64 = 0x1000;

/// What any register reads once the device is gone.
pub const GONE: u32 = u32::MAX;

/// Bits of [`CC`].
pub mod cc {
    /// Enable.
    pub const EN: u32 = 1;
    /// Command set and memory page size. Zero is the NVM set and 4 KiB.
    pub const CSS_MPS: u32 = 0x7f << 4;
    /// Shutdown notification.
    pub const SHN: u32 = 3 << 14;
    /// A normal shutdown.
    pub const SHN_NORMAL: u32 = 1 << 14;
    /// The sizes of I/O queue entries.
    pub const ENTRY_SIZES: u32 = 0xff << 16;
    /// 64-byte commands and 16-byte completions.
    pub const STANDARD_ENTRIES: u32 = 6 << 16 | 4 << 20;
}

/// Bits of [`CSTS`].
pub mod csts {
    /// Ready.
    pub const RDY: u32 = 1;
    /// Controller fatal status.
    pub const CFS: u32 = 2;
    /// Shutdown status.
    pub const SHST: u32 = 3 << 2;
    /// Shutdown is complete.
    pub const SHST_DONE: u32 = 2 << 2;
}

/// The fields of [`CAP`], with the zero-based ones corrected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The most entries in an I/O queue: 2 to 65536.
    pub max_entries: u32,
    /// CQR: queues must be contiguous on the bus.
    pub contiguous_queues: bool,
    /// How long to wait for each change of the ready bit.
    pub timeout: Duration,
    /// Bytes from one doorbell to the next.
    pub doorbell_stride: u32,
    /// Whether the NVM command set is there.
    pub nvm_commands: bool,
    /// The smallest memory page, in bytes.
    pub min_page: u64,
    /// Whether [`CRTO`] exists.
    pub has_crto: bool,
}

impl Capabilities {
    /// Decodes the register.
    pub fn decode(cap: u64) -> Self {
        let command_sets = cap >> 37 & 0xff;
        Self {
            max_entries: (cap & 0xffff) as u32 + 1,
            contiguous_queues: cap >> 16 & 1 == 1,
            timeout: Duration::from_millis(500 * (cap >> 24 & 0xff)),
            doorbell_stride: 4 << (cap >> 32 & 0xf),
            // Some drives list no command set at all, and mean NVM.
            nvm_commands: command_sets == 0 || command_sets & 1 == 1,
            min_page: 4096 << (cap >> 48 & 0xf),
            has_crto: cap >> 59 & 1 == 1,
        }
    }

    /// Encodes the register, for a controller with one page size.
    pub fn encode(&self) -> u64 {
        let page = u64::from(self.min_page.ilog2() - 12);
        u64::from(self.max_entries - 1)
            | u64::from(self.contiguous_queues) << 16
            | (self.timeout.as_millis() as u64 / 500) << 24
            | u64::from(self.doorbell_stride.ilog2() - 2) << 32
            | (if self.nvm_commands { 1 } else { 0x80 }) << 37
            | page << 48
            | page << 52
            | u64::from(self.has_crto) << 59
    }

    /// The offset of a submission queue's tail doorbell.
    pub fn sq_doorbell(&self, queue: u16) -> u64 {
        DOORBELLS + 2 * u64::from(queue) * u64::from(self.doorbell_stride)
    }

    /// The offset of a completion queue's head doorbell.
    pub fn cq_doorbell(&self, queue: u16) -> u64 {
        self.sq_doorbell(queue) + u64::from(self.doorbell_stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_based_fields_do_not_overflow() {
        let cap = Capabilities::decode(0x0000_0023_ff01_ffff);
        assert_eq!(cap.max_entries, 65536);
        assert_eq!(cap.timeout, Duration::from_millis(127_500));
        assert_eq!((cap.doorbell_stride, cap.min_page), (32, 4096));
        assert_eq!((cap.sq_doorbell(65535), cap.cq_doorbell(1)), (0x1000 + 65535 * 64, 0x1060));
        assert_eq!(cap.encode(), 0x0000_0023_ff01_ffff);
    }

    #[test]
    fn no_command_set_means_nvm() {
        assert!(Capabilities::decode(0).nvm_commands);
        assert!(!Capabilities::decode(0x80 << 37).nvm_commands);
    }
}
