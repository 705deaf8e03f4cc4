//! Telling whether a file has changed.
//!
//! A file system takes its times from a clock that ticks every few milliseconds, so a second write
//! within one tick would leave no trace. A version is therefore relied on only once its tick is over.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::time::ClockId;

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
    device: u64,
    inode: u64,
    /// The file's length.
    pub bytes: u64,
    changed: Duration,
}

impl StrictVersion {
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
        let file = self.file().metadata().ok().filter(|_| !self.is_device())?;
        let changed = Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
        Some(StrictVersion { device: file.dev(), inode: file.ino(), bytes: file.len(), changed })
    }

    /// Its version, if it is a regular file whose attributes can be read.
    pub fn version(&self) -> Option<FileVersion> {
        let file = self.file().metadata().ok().filter(|_| !self.is_device())?;
        let replaced =
            file.nlink() == 0 && fs::metadata(self.path()).is_ok_and(|now| !self.is_same(&now));
        Some(FileVersion { bytes: file.len(), modified: file.modified().ok()?, replaced })
    }

    /// Its version, after a wait until any further write would change that.
    pub fn stable_version(&self) -> Option<FileVersion> {
        let version = self.version()?;
        Backoff::SLEEP.until(LONGEST_TICK, || has_passed(version.modified));
        Some(version)
    }
}
