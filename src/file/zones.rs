//! A file's pages in the page cache, zone by zone: finding them, and bringing them there.

use std::{ops::Range, sync::Arc, thread};

use super::{Files, ZONE};
use crate::{Result, nvme::dma::HostMemory};

/// A disk needs several large reads in flight, and each thread waits for one.
pub const FILL_THREADS: u64 = 4;

/// A mapping of a drive's files. The CPU never reads through it, so a truncation raises no SIGBUS.
pub struct Zones {
    /// The files.
    pub files: Arc<dyn Files>,
    /// Their mapping, in whole pages.
    pub memory: Arc<HostMemory>,
}

impl Zones {
    /// Maps `files`. An error says why their cached pages cannot be read in place.
    pub fn new(files: Arc<dyn Files>) -> Result<Self> {
        let zones = Self { memory: files.map()?, files };
        // A fault then reads a whole zone, and into one huge page if the file system can. A forked
        // child has no use for the mapping. Both are only advice.
        for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
            zones.advise(0..zones.memory.bytes(), advice);
        }
        Ok(zones)
    }

    /// The bytes of the mapping that are in `zones`.
    pub fn bytes(&self, zones: Range<u64>) -> Range<u64> {
        zones.start * ZONE..(zones.end * ZONE).min(self.memory.bytes())
    }

    fn advise(&self, Range { start, end }: Range<u64>, advice: i32) -> bool {
        let first = self.memory.pointer(start, end - start);
        // SAFETY: the range is inside the mapping, and none of our advice changes its contents.
        unsafe { libc::madvise(first.cast(), (end - start) as usize, advice) == 0 }
    }

    /// Whether all of a zone is in the page cache.
    pub fn is_cached(&self, zone: u64) -> bool {
        let (start, bytes) = (zone * ZONE, self.files.bytes());
        let length = ZONE.min(bytes.saturating_sub(start));
        self.files.is_cached(self.memory.pointer(start, length), start..start + length)
    }

    /// Reads what is not cached of `zones`, and fills in their page tables. What cannot be read is
    /// left for a command to report.
    pub fn load(&self, zones: Range<u64>) {
        if !self.advise(self.bytes(zones.clone()), libc::MADV_POPULATE_READ) {
            // Linux before 5.14 has only this, which reads little at a time and does not wait.
            for offset in self.bytes(zones).step_by(128 << 10) {
                self.advise(
                    offset..self.memory.bytes().min(offset + (128 << 10)),
                    libc::MADV_WILLNEED,
                );
            }
        }
    }

    /// The same on several threads.
    pub fn fill(&self, zones: Range<u64>) {
        let share = (zones.end - zones.start).div_ceil(FILL_THREADS);
        thread::scope(|threads| {
            for first in zones.clone().step_by(share as usize) {
                let load = move || self.load(first..zones.end.min(first + share));
                if thread::Builder::new()
                    .name("nvm-fill".into())
                    .spawn_scoped(threads, load)
                    .is_err()
                {
                    load();
                }
            }
        });
    }
}
