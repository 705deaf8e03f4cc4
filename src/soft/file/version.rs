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

/// The attributes that a change of a file's contents alters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    bytes: u64,
    modified: SystemTime,
    /// Whether it has lost its last name to another file.
    replaced: bool,
}

impl Backing {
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
        let tick = || ClockId::CLOCK_REALTIME_COARSE.now().map(|now| UNIX_EPOCH + now.into());
        Backoff::SLEEP.until(LONGEST_TICK, || tick().is_ok_and(|tick| tick > version.modified));
        Some(version)
    }
}
