//! What the front end asks of whoever serves the I/O queues.

use std::sync::{Arc, atomic::AtomicU32};

use super::BusMap;
use crate::{
    Error, ErrorKind, Result,
    nvme::dma::{Guard, HostMemory, Peer},
};

/// The state of the controller as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// It serves commands.
    Working,
    /// It serves none until it is reset.
    Fatal,
    /// It has left the bus for good.
    Gone,
}

/// A queue pair whose rings have been checked.
#[derive(Clone)]
pub struct QueueSpec {
    /// The id of both queues.
    pub id: u16,
    /// The backend's address of the submission ring.
    pub sq: u64,
    /// Its entries.
    pub sq_entries: u32,
    /// The backend's address of the completion ring.
    pub cq: u64,
    /// Its entries.
    pub cq_entries: u32,
    /// Keeps both rings allocated.
    pub memory: [Arc<dyn std::any::Any + Send + Sync>; 2],
}

/// Serves I/O queues.
pub trait Backend: Send + Sync {
    /// The doorbell registers, the admin queue's first.
    fn doorbells(&self) -> &Arc<HostMemory>;

    /// Makes host memory reachable. Returns the backend's address of it.
    fn expose(&self, memory: &Arc<HostMemory>) -> Result<(u64, Guard)> {
        Ok((memory.address(), Box::new(())))
    }

    /// Whether it can read and write this memory.
    fn reaches(&self, peer: &Peer) -> bool;

    /// Whether it can write a real GPU's memory.
    fn writes_gpu_memory(&self) -> bool {
        false
    }

    /// The mappings have changed.
    fn remap(&self, map: &Arc<BusMap>);

    /// Starts serving a queue pair.
    fn attach(&self, queue: QueueSpec) -> Result<()>;

    /// Drops a queue pair and its commands. Returns whether they have all stopped touching memory.
    fn detach(&self, id: u16) -> bool;

    /// The same without waiting for them. If they have not stopped, ask again.
    fn try_detach(&self, id: u16) -> bool {
        self.detach(id)
    }

    /// The CPU has written one of this pair's doorbells.
    fn rung(&self, _id: u16) {}

    /// How many of its threads are sleeping, which a call of `rung` would wake.
    fn sleepers(&self) -> Arc<AtomicU32> {
        Arc::default()
    }

    /// Its state.
    fn condition(&self) -> Condition;

    /// Clears a fatal status. Every queue has been detached.
    fn reset(&self);

    /// Moves all completed writes to stable storage. Returns whether that worked.
    fn shut_down(&self) -> bool {
        true
    }

    /// What lay behind its latest failure of this kind, if it knows more than NVMe can say.
    fn cause(&self, _kind: ErrorKind) -> Option<Error> {
        None
    }

    /// I/O is about to start.
    fn begin_io(&self) -> Result<()>;

    /// The I/O that `begin_io` announced is over.
    fn end_io(&self) -> Result<()> {
        Ok(())
    }

    /// What has moved the data so far.
    fn engine(&self) -> String;

    /// How many queues keep it busy.
    fn useful_queues(&self) -> u32;
}
