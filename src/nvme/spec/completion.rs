//! Completion queue entries (CQEs).

use super::Status;

/// The parts of a completion that we use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// Dword 0: the command's own result.
    pub result: u32,
    /// The CID of the command that completed.
    pub cid: u16,
    /// How it went.
    pub status: Status,
}

impl Completion {
    /// The size of an entry.
    pub const BYTES: u64 = 16;

    /// The phase bit of an entry's last dword.
    pub const PHASE: u32 = 1 << 16;

    /// Decodes an entry from its first and last dwords.
    pub fn decode(first: u32, last: u32) -> Self {
        Self { result: first, cid: last as u16, status: Status::from_field((last >> 17) as u16) }
    }

    /// The last dword, which a controller writes after the others.
    pub fn last_dword(&self, phase: bool) -> u32 {
        u32::from(self.status.field()) << 17 | u32::from(phase) << 16 | u32::from(self.cid)
    }
}
