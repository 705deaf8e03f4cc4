//! Telling whether a file has changed.
//!
//! A file system takes its times from a clock that ticks every few milliseconds, so a second write
//! within one tick would leave no trace. A version is therefore relied on only once its tick is over.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::{
    sys::{stat::futimens, time::TimeSpec},
    time::ClockId,
};

use super::Backing;
use crate::wait::Backoff;

/// Twice the longest tick of Linux's clock. It ends the wait for a time that lies in the future.
const LONGEST_TICK: Duration = Duration::from_millis(20);

/// Whether the clock from which file systems take their times is past `time`.
fn has_passed(time: SystemTime) -> bool {
    ClockId::CLOCK_REALTIME_COARSE.now().is_ok_and(|now| UNIX_EPOCH + now.into() > time)
}

/// The attributes that a change of a file's contents alters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    bytes: u64,
    modified: SystemTime,
    /// Whether it has lost its last name to another file.
    replaced: bool,
}

/// A version that goes by the inode's time of change, which a program cannot set back. A `chmod` or a
/// new link changes it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StrictVersion {
    /// The file's device and inode. Joined files have a hash of theirs, and a count of their changes.
    pub(super) identity: (u64, u64),
    /// The file's length.
    pub bytes: u64,
    pub(super) changed: Duration,
    pub(super) modified: (i64, i64),
}

impl FileVersion {
    /// For joined files, whose changes are counted.
    pub(super) fn counted(changes: u64) -> Self {
        Self { bytes: changes, modified: UNIX_EPOCH, replaced: false }
    }
}

impl StrictVersion {
    pub(super) fn of(file: &fs::Metadata) -> Self {
        Self {
            identity: (file.dev(), file.ino()),
            bytes: file.len(),
            changed: Duration::new(file.ctime() as u64, file.ctime_nsec() as u32),
            modified: (file.mtime(), file.mtime_nsec()),
        }
    }

    /// Whether any further write would give the file another. A time without nanoseconds is from a
    /// file system that counts in one or two seconds.
    pub fn is_settled(&self) -> bool {
        let step = Duration::from_secs(if self.changed.subsec_nanos() == 0 { 2 } else { 0 });
        UNIX_EPOCH.checked_add(self.changed + step).is_some_and(has_passed)
    }

    /// The same after a wait for the clock's next tick.
    pub fn settles(&self) -> bool {
        Backoff::SLEEP.until(LONGEST_TICK, || self.is_settled())
    }
}

impl Backing {
    /// Its strict version, if it is a regular file whose attributes can be read.
    pub fn strict_version(&self) -> Option<StrictVersion> {
        self.file().metadata().ok().filter(|_| !self.is_device()).as_ref().map(StrictVersion::of)
    }

    /// Its version, if it is a regular file whose attributes can be read.
    pub fn version(&self) -> Option<FileVersion> {
        let file = self.file().metadata().ok().filter(|_| !self.is_device())?;
        let replaced =
            file.nlink() == 0 && fs::metadata(self.path()).is_ok_and(|now| !self.is_same(&now));
        Some(FileVersion { bytes: file.len(), modified: file.modified().ok()?, replaced })
    }

    /// Sets its times as a write call does. A store to a page that is dirty already would leave them.
    pub(super) fn touch(&self) {
        let tick = ClockId::CLOCK_REALTIME_COARSE
            .now()
            .map_or(0, |now| Duration::from(now).as_nanos() as u64);
        if self.touched.load(Relaxed) != tick && self.touched.swap(tick, Relaxed) != tick {
            // If that fails, the first store to each clean page still sets them.
            let _ = self.set_times();
        }
    }

    fn set_times(&self) -> nix::Result<()> {
        futimens(self.file(), &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW)
    }

    /// Comes after our own writes, so that any further write changes its versions. That takes a wait for
    /// the next tick, unless its file system gives a finer time once the last has been looked at, as most
    /// do from Linux 6.13. Setting the times within the tick shows whether it does.
    pub(super) fn settle(&self) {
        let Some(before) = self.strict_version().filter(|it| !it.is_settled()) else { return };
        let Some(after) = self.set_times().map_or(Some(before), |()| self.strict_version()) else {
            return;
        };
        if after == before || before.is_settled() {
            after.settles();
        }
    }
}
