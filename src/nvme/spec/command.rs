//! Submission queue entries (SQEs).

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Admin opcodes and their selectors.
pub mod admin {
    /// Delete an I/O submission queue.
    pub const DELETE_SQ: u8 = 0x00;
    /// Create an I/O submission queue.
    pub const CREATE_SQ: u8 = 0x01;
    /// Get a log page.
    pub const GET_LOG: u8 = 0x02;
    /// Delete an I/O completion queue.
    pub const DELETE_CQ: u8 = 0x04;
    /// Create an I/O completion queue.
    pub const CREATE_CQ: u8 = 0x05;
    /// Identify.
    pub const IDENTIFY: u8 = 0x06;
    /// Set a feature.
    pub const SET_FEATURES: u8 = 0x09;
    /// Get a feature.
    pub const GET_FEATURES: u8 = 0x0a;

    /// Identify: one namespace.
    pub const CNS_NAMESPACE: u32 = 0;
    /// Identify: the controller.
    pub const CNS_CONTROLLER: u32 = 1;
    /// Identify: the active namespaces above a given one.
    pub const CNS_ACTIVE_LIST: u32 = 2;
    /// Feature: the number of I/O queues.
    pub const FEATURE_QUEUES: u32 = 7;
    /// Feature: the host memory buffer.
    pub const FEATURE_HOST_MEMORY: u32 = 0x0d;
}

/// Opcodes of the NVM command set.
pub mod io {
    /// Flush the write cache.
    pub const FLUSH: u8 = 0x00;
    /// Write.
    pub const WRITE: u8 = 0x01;
    /// Read.
    pub const READ: u8 = 0x02;
    /// Compare.
    pub const COMPARE: u8 = 0x05;
    /// Dataset Management.
    pub const DATASET_MANAGEMENT: u8 = 0x09;
    /// FUA, in CDW12: complete only from stable storage.
    pub const FORCE_UNIT_ACCESS: u32 = 1 << 30;

    /// Names a command on `drive` in a message: "read at block 8 of emu".
    pub fn describe(opcode: u8, lba: u64, drive: &str) -> String {
        match opcode {
            FLUSH => format!("flush of {drive}"),
            WRITE => format!("write at block {lba} of {drive}"),
            READ => format!("read at block {lba} of {drive}"),
            _ => format!("command {opcode:#04x} to {drive}"),
        }
    }
}

/// A command's data pointer, as bus addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Prps {
    /// The first byte.
    pub first: u64,
    /// Nothing, the second page, or a list of all pages but the first.
    pub second: u64,
}

/// One submission queue entry (SQE).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    /// What to do.
    pub opcode: u8,
    /// Fusing and SGLs, which we never use.
    pub flags: u8,
    /// The command identifier (CID), unique among the queue's outstanding commands.
    pub cid: u16,
    /// The namespace.
    pub nsid: u32,
    /// Command dwords 2 and 3.
    pub cdw2_3: u64,
    /// The metadata pointer, which we never use.
    pub mptr: u64,
    /// The data.
    pub prps: Prps,
    /// For a read or write, the low half of the starting LBA.
    pub cdw10: u32,
    /// For a read or write, the high half of the starting LBA.
    pub cdw11: u32,
    /// For a read or write, the number of blocks less one (NLB), and flags.
    pub cdw12: u32,
    /// Command dwords 13 to 15.
    pub cdw13_15: [u32; 3],
}

const _: () = assert!(size_of::<Command>() == 64);

impl Command {
    #[inline]
    fn new(opcode: u8, nsid: u32, prps: Prps, [cdw10, cdw11, cdw12]: [u32; 3]) -> Self {
        Self { opcode, nsid, prps, cdw10, cdw11, cdw12, ..Self::default() }
    }

    /// A read or write of 1 to 65536 blocks.
    #[inline]
    pub fn transfer(opcode: u8, nsid: u32, lba: u64, blocks: u32, prps: Prps) -> Self {
        debug_assert!((1..=65536).contains(&blocks));
        Self::new(opcode, nsid, prps, [lba as u32, (lba >> 32) as u32, blocks - 1])
    }

    /// A flush.
    pub fn flush(nsid: u32) -> Self {
        Self::new(io::FLUSH, nsid, Prps::default(), [0; 3])
    }

    /// An identify command, which fills one page.
    pub fn identify(cns: u32, nsid: u32, prps: Prps) -> Self {
        Self::new(admin::IDENTIFY, nsid, prps, [cns, 0, 0])
    }

    /// Asks for the first `bytes` of a log of the whole controller.
    pub fn get_log(id: u8, bytes: u32, prps: Prps) -> Self {
        Self::new(admin::GET_LOG, u32::MAX, prps, [(bytes / 4 - 1) << 16 | u32::from(id), 0, 0])
    }

    /// Asks for `pairs` I/O queue pairs, at least one.
    pub fn set_queue_count(pairs: u16) -> Self {
        let zero_based = u32::from(pairs - 1);
        let dwords = [admin::FEATURE_QUEUES, zero_based << 16 | zero_based, 0];
        Self::new(admin::SET_FEATURES, 0, Prps::default(), dwords)
    }

    /// Asks how many I/O queue pairs there are.
    pub fn get_queue_count() -> Self {
        Self::new(admin::GET_FEATURES, 0, Prps::default(), [admin::FEATURE_QUEUES, 0, 0])
    }

    /// Gives the controller `pages` of host memory, in the `parts` that the descriptors at `list` name.
    pub fn enable_host_memory(pages: u32, list: u64, parts: u32) -> Self {
        let dwords = [admin::FEATURE_HOST_MEMORY, 1, pages];
        let command = Self::new(admin::SET_FEATURES, 0, Prps::default(), dwords);
        Self { cdw13_15: [list as u32, (list >> 32) as u32, parts], ..command }
    }

    /// Creates a contiguous completion queue without interrupts.
    pub fn create_cq(queue: u16, entries: u32, ring: u64) -> Self {
        let dwords = [(entries - 1) << 16 | u32::from(queue), 1, 0];
        Self::new(admin::CREATE_CQ, 0, Prps { first: ring, second: 0 }, dwords)
    }

    /// Creates a contiguous submission queue that completes to the queue of the same id.
    pub fn create_sq(queue: u16, entries: u32, ring: u64) -> Self {
        let dwords = [(entries - 1) << 16 | u32::from(queue), u32::from(queue) << 16 | 1, 0];
        Self::new(admin::CREATE_SQ, 0, Prps { first: ring, second: 0 }, dwords)
    }

    /// Deletes a queue, with [`admin::DELETE_SQ`] or [`admin::DELETE_CQ`].
    pub fn delete_queue(opcode: u8, queue: u16) -> Self {
        Self::new(opcode, 0, Prps::default(), [queue.into(), 0, 0])
    }

    /// The starting LBA of a read or write.
    pub fn lba(&self) -> u64 {
        u64::from(self.cdw11) << 32 | u64::from(self.cdw10)
    }

    /// The block count of a read or write.
    pub fn blocks(&self) -> u32 {
        (self.cdw12 & 0xffff) + 1
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_read_has_its_fields_at_the_specified_bytes() {
        let prps = Prps { first: 0x11, second: 0x22 };
        let read =
            Command { cid: 0x0504, ..Command::transfer(io::READ, 7, 3 << 32 | 9, 65536, prps) };
        let mut expected = [0; 64];
        let fields = [(0, 2), (2, 4), (3, 5), (4, 7), (24, 0x11), (32, 0x22), (40, 9), (44, 3)];
        for (at, byte) in fields.into_iter().chain([(48, 0xff), (49, 0xff)]) {
            expected[at] = byte;
        }
        assert_eq!(read.as_bytes(), expected);
        assert_eq!((read.lba(), read.blocks()), (3 << 32 | 9, 65536));
    }
}
