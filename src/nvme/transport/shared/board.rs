//! The shared memory in which a client sees, with no request, whether its queues still exist.

use std::{fs::File, sync::atomic::Ordering};

use crate::{
    Result, error,
    nvme::{
        dma::{HostMemory, Length},
        spec::PAGE,
    },
};

/// What has become of a set of queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetState {
    /// It was never created, or was deleted as asked.
    Absent,
    /// It exists.
    Live,
    /// A reset of the controller has removed it.
    Reset,
    /// The server has deleted it, since Linux was about to change blocks of its lease.
    LeaseEnded,
}

/// A word for each queue id. Only the server writes them.
pub struct Board(HostMemory);

const BYTES: u64 = 4 << u16::BITS;

impl Board {
    /// For the server. The file is for the client.
    pub fn create() -> Result<(Self, File)> {
        HostMemory::shareable(Length(BYTES).padded(PAGE)?).map(|(it, file)| (Self(it), file))
    }

    /// For the client.
    pub fn open(file: &File) -> Result<Self> {
        let memory = Some(HostMemory::of_shared(file)?).filter(|it| it.bytes() == BYTES);
        memory.map(Self).ok_or_else(|| error!(Controller, "the server's board has another size"))
    }

    /// That of the set whose first id is `set`.
    pub fn state(&self, set: u16) -> SetState {
        use SetState::*;
        // It orders nothing: a client frees no memory before the server has answered a `Delete`.
        let word = self.0.word(4 * u64::from(set)).load(Ordering::Relaxed);
        [Live, Reset, LeaseEnded].into_iter().find(|&it| it as u32 == word).unwrap_or(Absent)
    }

    /// Sets that.
    pub fn post(&self, set: u16, state: SetState) {
        self.0.word(4 * u64::from(set)).store(state as u32, Ordering::Relaxed);
    }
}
