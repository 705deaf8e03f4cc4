//! Telling whether a file has changed.
//!
//! A file system takes its times from a clock that ticks every few milliseconds, so a second write
//! within one tick would leave no trace. A stamp is therefore kept only once that cannot happen.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::Backing;

/// Twice the longest tick of Linux's clock.
const TICK: Duration = Duration::from_millis(20);

/// What a change of a file's contents alters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    bytes: u64,
    modified: SystemTime,
    /// Whether it has lost its last name to another file.
    replaced: bool,
}

impl Stamp {
    /// How long a write may still be given this stamp's time.
    fn rest_of_tick(&self) -> Option<Duration> {
        TICK.checked_sub(self.modified.elapsed().ok()?)
    }
}

impl Backing {
    /// Its stamp, if it is a file and will say.
    pub fn stamp(&self) -> Option<Stamp> {
        let file = self.file().metadata().ok().filter(|_| !self.is_device())?;
        let replaced =
            file.nlink() == 0 && fs::metadata(self.path()).is_ok_and(|now| !self.is_same(&now));
        Some(Stamp { bytes: file.len(), modified: file.modified().ok()?, replaced })
    }

    /// Waits until any write would change its stamp.
    pub fn outwait_last_write(&self) {
        thread::sleep(self.stamp().and_then(|stamp| stamp.rest_of_tick()).unwrap_or_default());
    }

    /// The same with no wait, after a write of ours: it is dated a nanosecond before its tick. Only
    /// the file's owner may do that, and a file system that counts seconds would lose one.
    pub fn backdate_own_write(&self) {
        let Some(stamp) = self.stamp().filter(|stamp| stamp.rest_of_tick().is_some()) else {
            return;
        };
        if stamp.modified.duration_since(UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() > 0) {
            let _ = self.file().set_modified(stamp.modified - Duration::from_nanos(1));
        }
    }
}
