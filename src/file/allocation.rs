//! Which bytes of a file its file system stores, and on what.

use std::{iter, ops::Range, os::unix::fs::MetadataExt};

use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};

use super::{OpenFile, extents};
use crate::system::Machine;

/// How Linux's names start for the block devices that are memory, or that store nothing.
const MEMORY_DISKS: [&str; 4] = ["ram", "zram", "nullb", "pmem"];

impl OpenFile {
    /// The parts of `range` that are no holes. Where the file system cannot tell, that is all of it.
    pub fn data_ranges(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (mut next, end) = (range.start, range.end.min(self.bytes()));
        // Every read names its own offset, so moving the file's position disturbs none.
        let seek = |from: u64, to| lseek(self.file(), from as i64, to).map(|at| at as u64);
        iter::from_fn(move || {
            let start = match seek(next, Whence::SeekData) {
                Err(Errno::ENXIO) => end,
                found => found.unwrap_or(next).max(next),
            };
            let hole = seek(start, Whence::SeekHole).ok().filter(|&hole| hole > start);
            next = hole.unwrap_or(end).min(end);
            (start < end).then_some(start..next)
        })
    }

    /// The share of `range` that was never written: holes, and space that is only reserved.
    pub fn unwritten_share(&self, range: Range<u64>) -> f64 {
        let range = range.start..range.end.min(self.bytes());
        // Seeking takes reserved space for data once its zeros are in the page cache.
        let written = extents::written_bytes(self.file(), range.clone())
            .unwrap_or_else(|_| self.data_ranges(range.clone()).map(|it| it.end - it.start).sum());
        1.0 - written as f64 / range.end.saturating_sub(range.start).max(1) as f64
    }

    /// What it is stored on, if that is no drive: tmpfs, a disk in memory, or a loop device whose own
    /// file goes through the page cache.
    pub fn memory_below(&self) -> Option<String> {
        if self.is_in_memory() {
            return Some("tmpfs".into());
        }
        let (machine, own) = (Machine::this(), self.file().metadata().ok()?);
        let device = if self.is_device() {
            machine.block_device(own.rdev())
        } else {
            machine.block_device_of(self.file())
        };
        device?.disks().into_iter().find(|disk| {
            MEMORY_DISKS.iter().any(|start| disk.starts_with(start))
                || machine.read(format!("/sys/block/{disk}/loop/dio")).as_deref() == Some("0")
        })
    }
}
