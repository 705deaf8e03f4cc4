//! What a command of a program's own does, as far as the specification says.
//!
//! `include/nvm/detail/passthrough.cuh` knows the same of I/O commands.

use super::{Command, IDENTIFY_BYTES, admin, io};

/// What is known of a command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// The bytes of data that it moves.
    pub bytes: Option<u64>,
    /// Whether it leaves all stored data as it is.
    pub keeps_data: bool,
    /// How it would break the driver.
    pub breaks: Option<&'static str>,
}

impl Effects {
    /// Of an admin command.
    pub fn of_admin(command: &Command) -> Self {
        const ABORT: u8 = 0x08;
        const ASYNCHRONOUS_EVENT: u8 = 0x0c;
        const NAMESPACE_MANAGEMENT: u8 = 0x0d;
        const FIRMWARE_COMMIT: u8 = 0x10;
        const SELF_TEST: u8 = 0x14;
        const NAMESPACE_ATTACHMENT: u8 = 0x15;
        const KEEP_ALIVE: u8 = 0x18;
        const VIRTUALIZATION: u8 = 0x1c;
        const DOORBELL_BUFFER: u8 = 0x7c;
        const FORMAT: u8 = 0x80;
        const GET_LBA_STATUS: u8 = 0x86;
        /// Firmware Commit's action that activates at once, which may take a reset.
        const ACTIVATE_NOW: u32 = 3;

        let Command { opcode, cdw10, cdw11, cdw12, .. } = *command;
        let keeps = |bytes| Self { bytes, keeps_data: true, breaks: None };
        let breaks = |why| Self { breaks: Some(why), ..Self::default() };
        let dwords = |zero_based: u32| Some(4 * (u64::from(zero_based) + 1));
        match (opcode, cdw10 & 0xff) {
            (admin::GET_LOG, _) => keeps(dwords(cdw11 << 16 | cdw10 >> 16)),
            (admin::IDENTIFY, _) => keeps(Some(IDENTIFY_BYTES as u64)),
            (admin::GET_FEATURES, _) => keeps(None),
            (GET_LBA_STATUS, _) => keeps(dwords(cdw12)),
            (SELF_TEST | KEEP_ALIVE, _) => keeps(Some(0)),
            (admin::CREATE_SQ | admin::CREATE_CQ | admin::DELETE_SQ | admin::DELETE_CQ, _)
            | (admin::SET_FEATURES, admin::FEATURE_QUEUES)
            | (VIRTUALIZATION, _) => breaks("the library owns the queues"),
            (admin::SET_FEATURES, admin::FEATURE_HOST_MEMORY) | (DOORBELL_BUFFER, _) => {
                breaks("the drive would go on using its memory after it has completed")
            }
            (ABORT, _) => breaks("the library owns the CIDs"),
            (ASYNCHRONOUS_EVENT, _) => breaks("it completes only when an event comes"),
            (NAMESPACE_MANAGEMENT | NAMESPACE_ATTACHMENT | FORMAT, _) => {
                breaks("it would change a namespace under the open queues")
            }
            (FIRMWARE_COMMIT, _) if cdw10 >> 3 & 7 == ACTIVATE_NOW => {
                breaks("activating firmware at once may stop the open queues")
            }
            _ => Self::default(),
        }
    }

    /// Of an I/O command, on a namespace with blocks of 2^`block_shift` bytes.
    pub fn of_io(command: &Command, block_shift: u32) -> Self {
        const VERIFY: u8 = 0x0c;
        const RESERVATION_REPORT: u8 = 0x0e;
        const RANGE_BYTES: u64 = 16;

        let (opcode, cdw10) = (command.opcode, u64::from(command.cdw10));
        let bytes = match opcode {
            io::READ | io::WRITE | io::COMPARE => Some(u64::from(command.blocks()) << block_shift),
            io::DATASET_MANAGEMENT => Some(RANGE_BYTES * ((cdw10 & 0xff) + 1)),
            RESERVATION_REPORT => Some(4 * (cdw10 + 1)),
            _ => None,
        };
        let keeps_data =
            matches!(opcode, io::FLUSH | io::READ | io::COMPARE | VERIFY | RESERVATION_REPORT);
        Self { bytes, keeps_data, breaks: None }
    }
}

/// Whether a command moves data to the drive, and whether from it. Every opcode's low bits say so.
pub fn directions(opcode: u8) -> (bool, bool) {
    (opcode & 1 != 0, opcode & 2 != 0)
}
