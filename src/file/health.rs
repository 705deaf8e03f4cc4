//! Whether a set's files are still what was opened, why a call failed, and which calls are in flight.

use std::{
    collections::BTreeSet,
    io,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{Action, OpenFile, open::Extent, sync::Syncs};
use crate::{Error, Result, error, wait};

/// Stands before each system call that reads, writes or syncs. It may block; it returns the most
/// bytes that the call may move, or an error to take the call's place.
#[cfg(feature = "internals")]
pub type Interceptor = Box<dyn Fn(Action) -> io::Result<usize> + Send + Sync>;

#[derive(Default)]
struct Serials {
    last: u64,
    in_flight: BTreeSet<u64>,
}

/// Writes that have begun and not ended. One that its caller has given up on could land on a later one,
/// unless that waits for it.
#[derive(Default)]
pub struct WritesInFlight(Mutex<Serials>);

impl WritesInFlight {
    /// Records that a write has begun, and returns its serial number.
    pub fn begin(&self) -> u64 {
        let serials = &mut *self.0.lock();
        serials.last += 1;
        serials.in_flight.insert(serials.last);
        serials.last
    }

    pub fn end(&self, serial: u64) {
        self.0.lock().in_flight.remove(&serial);
    }

    /// A number that stays the same until the next write begins. There is none while a write is in flight.
    pub fn idle_mark(&self) -> Option<u64> {
        let serials = self.0.lock();
        serials.in_flight.is_empty().then_some(serials.last)
    }

    /// Waits for the writes that have begun so far.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let last = self.0.lock().last;
        let have_ended = || self.0.lock().in_flight.first().is_none_or(|&first| first > last);
        if wait::until(timeout, have_ended)? { Ok(()) } else { Err(stuck()) }
    }
}

#[derive(Default)]
pub struct Health {
    #[cfg(feature = "internals")]
    pub interceptor: OnceLock<Interceptor>,
    syncs: Syncs,
    /// The numbers of the files that have had a write since their last sync.
    unsynced: Mutex<BTreeSet<usize>>,
    /// The numbers of the files that we have stored to since the version was last asked for.
    pub stored: Mutex<BTreeSet<usize>>,
    /// What has happened to a file that makes all writes vain, the earlier ones too.
    damage: OnceLock<Error>,
    /// Whether a write may have made a truncated file longer again, with a hole before it.
    regrown: AtomicBool,
    /// The reads, writes and syncs that have begun and not ended.
    pub calls_in_flight: AtomicUsize,
    /// Each write job, whoever has started it.
    pub write_jobs: WritesInFlight,
    /// Each batch of the CPU's own writes.
    pub write_batches: WritesInFlight,
}

/// The error of a wait for the file system that has run out.
pub fn stuck() -> Error {
    error!(Timeout, "a call to the file system has not returned").with_help(
        "if it is only slow, raise the timeout. Until the call returns it may still use its buffer, \
         the drive cannot be reset or written, and no other writer can open the file",
    )
}

fn lost_writes(error: io::Error) -> Error {
    Error::os("writes since the last good flush may be lost, because fdatasync failed", error)
        .with_help("mend the cause, open the file again, and repeat those writes")
}

fn shrinkage(file: &OpenFile, Extent { bytes, .. }: Extent) -> Option<Error> {
    let opened = file.bytes();
    (bytes < opened).then(|| {
        error!(Os, "the file is now {bytes} bytes, and was {opened} when it was opened")
            .with_help("something else has truncated it; open it again once that is done")
    })
}

/// The error of a call on `file` that failed, or that found the end of the file too soon.
pub fn explain(file: &OpenFile, action: Action, error: io::Error) -> Error {
    if let Some(cause) = file.extent().ok().and_then(|now| shrinkage(file, now)) {
        return cause;
    }
    let help = match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => "free some space; fallocate reserves it ahead",
        Some(libc::EFBIG) => "raise the limit on file sizes, which `ulimit -f` shows",
        Some(libc::EPERM) => "see with lsattr whether the file has been made immutable",
        _ => "look for errors of the disk or the file system in dmesg",
    };
    let what = if action == Action::Read { "read" } else { "written" };
    Error::os(format!("the file cannot be {what}"), error).with_help(help)
}

impl Health {
    /// The most bytes that the next call may move.
    #[cfg_attr(not(feature = "internals"), allow(unused_variables))]
    pub fn allowance(&self, action: Action) -> io::Result<usize> {
        #[cfg(feature = "internals")]
        if let Some(interceptor) = self.interceptor.get() {
            return interceptor(action);
        }
        Ok(usize::MAX)
    }

    /// Has the next sync cover the file `number`. It must come after the write call, or a sync that began
    /// during the call would take the mark for its own.
    pub fn mark_unsynced(&self, number: usize) {
        self.unsynced.lock().insert(number);
    }

    /// Whether any file has been written since its last sync.
    pub fn has_unsynced(&self) -> bool {
        !self.unsynced.lock().is_empty()
    }

    /// Fails if `file` has been truncated or deleted. Writes ask before each call, so that they do
    /// not make it grow again. They ask afterwards too, with the offset where they `ended`: Linux has
    /// no write that refuses to extend a file, so a truncation can come between.
    pub fn check_writable(&self, file: &OpenFile, ended: Option<u64>) -> Result<()> {
        let now = file.extent().map_err(|error| explain(file, Action::Flush, error))?;
        if let Some(cause) = shrinkage(file, now) {
            self.damage.get_or_init(|| cause);
            // A reader that must see this has seen the write's completion, which releases it.
            self.regrown.fetch_or(ended == Some(now.bytes), Relaxed);
        } else if file.had_name() && !now.has_name {
            self.damage.get_or_init(|| {
                error!(
                    Os,
                    "the file has been deleted or replaced, so what is written to it is lost"
                )
                .with_help("it can still be read, for as long as it stays open")
            });
        }
        self.damage.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails if a file may have zeros where a truncation has taken its data.
    #[inline]
    pub fn check_readable(&self) -> Result<()> {
        if self.regrown.load(Relaxed) {
            return Err(error!(
                Os,
                "the file was truncated during a write, and may now have a hole"
            )
            .with_help("its contents are lost; restore it"));
        }
        Ok(())
    }

    /// Moves all completed writes to stable storage. `sync` syncs the file with a number, and `open` opens
    /// it to see whether it still has a name and its length.
    pub fn sync<F: AsRef<OpenFile>>(
        &self,
        sync: impl Fn(usize) -> io::Result<()>,
        open: impl Fn(usize) -> Result<F>,
    ) -> Result<()> {
        let sync_one = |number| loop {
            match self.allowance(Action::Flush).and_then(|_| sync(number)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        };
        let sync_all = || {
            let mut synced = Ok(());
            let unsynced = std::mem::take(&mut *self.unsynced.lock());
            for number in unsynced {
                // After a failure the other files are still worth saving.
                synced = synced.and(sync_one(number));
                if let Err(error) =
                    open(number).and_then(|file| self.check_writable(file.as_ref(), None))
                {
                    self.damage.get_or_init(|| error);
                }
            }
            synced
        };
        self.syncs.run(sync_all).map_err(lost_writes)?;
        self.damage.get().cloned().map_or(Ok(()), Err)
    }

    /// Why no sync can succeed any more, if that is so.
    pub fn loss(&self) -> Option<Error> {
        self.syncs.failure().map(lost_writes).or_else(|| self.damage.get().cloned())
    }
}
