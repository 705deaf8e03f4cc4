//! `fdatasync` that never reports success over lost data.
//!
//! Linux tells of a failed writeback once for each open file, and may then drop the pages, so the
//! next call succeeds. Hence a descriptor that was open before the writes, one call at a time, and a
//! failure that is kept for good. Callers that wait together share a call.

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Syncs {
    /// Calls begun. Sequentially consistent, so that one counted after a caller has looked begins
    /// after that caller's writes.
    begun: AtomicU64,
    /// The number of the last call that ended. It is locked during a call.
    ended: Mutex<u64>,
    failure: OnceLock<i32>,
}

impl Syncs {
    /// Returns once a `call` that began after this did has ended.
    pub fn run(&self, call: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let too_early = self.begun.load(SeqCst);
        let mut ended = self.ended.lock();
        if *ended <= too_early {
            *ended = self.begun.fetch_add(1, SeqCst) + 1;
            // Even after a failure it is worth saving what can be saved.
            if let Err(error) = call() {
                self.failure.get_or_init(|| error.raw_os_error().unwrap_or(libc::EIO));
            }
        }
        self.failure().map_or(Ok(()), Err)
    }

    /// The first failure.
    pub fn failure(&self) -> Option<io::Error> {
        self.failure.get().copied().map(io::Error::from_raw_os_error)
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use super::*;

    #[test]
    fn a_call_that_has_begun_covers_no_later_caller() {
        let (syncs, inside, calls) = (Syncs::default(), Barrier::new(2), AtomicU64::new(0));
        let count = || Ok(_ = calls.fetch_add(1, SeqCst));
        thread::scope(|scope| {
            scope.spawn(|| syncs.run(|| Ok(_ = inside.wait())).unwrap());
            inside.wait();
            syncs.run(count).unwrap();
        });
        assert_eq!(calls.into_inner(), 1);
    }
}
