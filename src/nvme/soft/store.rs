//! Where the software controller's blocks are kept.

use std::{sync::Arc, time::Duration};

use nix::sys::signal::{SigSet, Signal};

use super::{BusMap, walk::Segment};
use crate::{Error, ErrorKind, nvme::spec::Status};

/// What a command does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Reads blocks.
    Read,
    /// Writes blocks.
    Write {
        /// Whether they must be on stable storage before it completes: FUA.
        durable: bool,
    },
    /// Moves completed writes to stable storage.
    Flush,
}

/// Which command a result belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    pub queue: u16,
    pub cid: u16,
}

/// A checked command.
pub struct Operation<'a> {
    pub tag: Tag,
    pub action: Action,
    /// In bytes, as is `length`; both are whole blocks, and inside the store.
    pub offset: u64,
    pub length: u64,
    pub segments: &'a [Segment],
    /// Keeps the segments allocated. An operation that finishes later must hold a clone.
    pub map: &'a Arc<BusMap>,
}

/// The signs that a disk, and not the CPU, is the limit.
#[derive(Clone, Copy, Default)]
pub struct Disk {
    /// While it has a backlog of our operations, how long a recent one took.
    pub latency: Option<Duration>,
    /// The time of a submission that had to wait for room in its queue.
    pub blocked: Duration,
}

/// A write past `ulimit -f` sends SIGXFSZ to its thread, which would end the process. A thread that
/// has called this gets only the error.
pub fn block_file_size_signal() {
    SigSet::from(Signal::SIGXFSZ).thread_block().expect("the signal exists");
}

/// The blocks of a namespace.
pub trait Store: Send + Sync {
    /// A way in for one worker.
    fn session(self: Arc<Self>) -> Box<dyn Session>;

    /// Moves completed writes to stable storage. Returns whether that worked, and in time.
    fn sync(self: Arc<Self>, _timeout: Duration) -> bool {
        true
    }

    /// What lay behind its latest failure of this kind.
    fn cause(&self, _kind: ErrorKind) -> Option<Error> {
        None
    }

    /// What has moved the data so far.
    fn engine(&self) -> String;
}

/// One worker's use of a store.
pub trait Session: Send {
    /// A read at this offset comes soon.
    fn prefetch(&self, _offset: u64, _length: u64) {}

    /// Returns the status, or nothing if `collect` will.
    fn start(&mut self, operation: &Operation<'_>) -> Option<Status>;

    /// Pushes started operations along, and adds the results of those that have finished.
    fn collect(&mut self, _done: &mut Vec<(Tag, Status)>) {}

    /// What the last `collect` saw of a disk.
    fn disk(&self) -> Disk {
        Disk::default()
    }
}
