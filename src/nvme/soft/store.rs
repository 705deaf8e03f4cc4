//! Where the software controller's blocks are kept.

use std::{sync::Arc, time::Duration};

use super::BusMap;
use crate::{
    Error, ErrorKind,
    file::{Disk, Request, Tag},
    nvme::spec::Status,
};

/// A checked command. Its offset and length are whole blocks, and inside the store.
pub type Operation<'a> = Request<'a, BusMap>;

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
