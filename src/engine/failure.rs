//! Failures of work that nobody waited for. Each is returned by some later call, or else printed.

use std::{
    io::{self, Write},
    process,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

use crate::{Error, Result};

/// Every failure that still has an owner, for the report at exit.
static ALL: Mutex<Vec<Weak<Failure>>> = Mutex::new(Vec::new());

/// Prints an error that no call can return.
pub fn print(error: &Error) {
    let _ = writeln!(io::stderr(), "nvm-gpu: error: {error}");
}

/// An error that waits for a call to return it. If none has when its last owner goes, it is printed.
struct Failure {
    error: Error,
    /// The process that met the failure. A forked child does not report its parent's.
    process: u32,
    is_reported: AtomicBool,
}

impl Failure {
    fn new(error: Error) -> Arc<Self> {
        let failure =
            Arc::new(Self { error, process: process::id(), is_reported: AtomicBool::new(false) });
        let mut all = ALL.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&failure));
        failure
    }

    fn collect(&self) -> Error {
        self.is_reported.store(true, SeqCst);
        self.error.clone()
    }

    fn print_unless_reported(&self) {
        if self.process == process::id() && !self.is_reported.swap(true, SeqCst) {
            print(&self.error.clone().context("an unchecked call has failed"));
        }
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        self.print_unless_reported();
    }
}

/// Prints the failures whose owners are still there as the process ends.
pub fn print_uncollected() {
    let all = std::mem::take(&mut *ALL.lock());
    all.iter().filter_map(Weak::upgrade).for_each(|failure| failure.print_unless_reported());
}

/// The first failure of a table, or of a set of queues, that none of its calls has returned yet.
#[derive(Default)]
pub struct PendingFailure(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    first: Option<Arc<Failure>>,
    /// The failed write that the drive was given last. Until a call has returned it, it speaks for later ones.
    on_drive: Weak<Failure>,
}

impl PendingFailure {
    /// Keeps `error`, unless an earlier one is pending. If it cost a write, the drive's `failed_writes`
    /// get it too.
    pub fn set(&self, error: Error, failed_writes: Option<&FailedWrites>) {
        let pending = &mut *self.0.lock();
        let is_on_drive = pending.on_drive.upgrade().is_some_and(|it| !it.is_reported.load(SeqCst));
        let failed_writes = failed_writes.filter(|_| !is_on_drive);
        if pending.first.is_some() && failed_writes.is_none() {
            return;
        }
        let failure = Failure::new(error);
        if let Some(FailedWrites(list)) = failed_writes {
            let mut list = list.lock();
            list.retain(|known| !known.is_reported.load(SeqCst));
            list.push(failure.clone());
            pending.on_drive = Arc::downgrade(&failure);
        }
        pending.first.get_or_insert(failure);
    }

    /// Returns the pending failure, once.
    pub fn take(&self) -> Result<()> {
        let pending = std::mem::take(&mut *self.0.lock());
        pending.first.map_or(Ok(()), |failure| Err(failure.collect()))
    }
}

/// The failed writes of one drive, which outlive the tables and queues that made them.
#[derive(Default)]
pub struct FailedWrites(Mutex<Vec<Arc<Failure>>>);

impl FailedWrites {
    /// Returns the first failed write that no call has returned yet.
    pub fn take(&self) -> Result<()> {
        let mut list = self.0.lock();
        list.retain(|known| !known.is_reported.load(SeqCst));
        list.first().map_or(Ok(()), |failure| Err(failure.collect()))
    }
}
