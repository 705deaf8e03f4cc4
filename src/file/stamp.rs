//! The attributes that a write changes.
//!
//! A file system takes its times from a clock that ticks every few milliseconds, so a second write
//! within one tick may leave no trace. Times can be relied on only once their tick is over.

use std::{
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    time::Duration,
};

use nix::time::ClockId;

use super::{descriptors::Descriptors, open::FileSystem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub bytes: u64,
    /// The mtime, in seconds and nanoseconds. A program can set it back.
    pub modified: (i64, i64),
    /// The ctime, which no program can set. A `chmod`, a link or a rename moves it too.
    pub changed: Duration,
    pub links: u64,
}

impl From<Metadata> for Stamp {
    fn from(found: Metadata) -> Self {
        Self {
            bytes: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: Duration::new(found.ctime() as u64, found.ctime_nsec() as u32),
            links: found.nlink(),
        }
    }
}

impl Stamp {
    /// The stamp of the file `number`, or `None` if it is of a large set and has lost its name.
    /// `asks_server` has a network file system leave the attributes that it has cached aside.
    pub fn of(descriptors: &Descriptors, number: usize, asks_server: bool) -> Option<Self> {
        if let Some(file) = descriptors.held().get(number) {
            if asks_server && file.file_system() == FileSystem::Other {
                file.refresh_attributes();
            }
            return file.file().metadata().ok().map(Self::from);
        }
        let placement = &descriptors.layout.files[number];
        let found = fs::metadata(&placement.path).ok()?;
        ((found.dev(), found.ino()) == placement.identity).then(|| found.into())
    }

    /// Whether any further write call would give the file another stamp. A time without nanoseconds is
    /// from a file system that counts in one or two seconds.
    pub fn is_settled(&self) -> bool {
        let step = Duration::from_secs(if self.changed.subsec_nanos() == 0 { 2 } else { 0 });
        let now = ClockId::CLOCK_REALTIME_COARSE.now();
        now.is_ok_and(|now| Duration::from(now) > self.changed.saturating_add(step))
    }
}
