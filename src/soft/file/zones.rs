//! A file's pages in the page cache, zone by zone: finding them, and bringing them there.

use std::{ops::Range, sync::Arc, thread};

use memmap2::MmapOptions;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::{FileStore, ZONE, probe::Probe};
use crate::{Error, Result, dma::HostMemory};

/// A disk needs several large reads in flight, and each thread waits for one.
const FILL_THREADS: u64 = 4;

/// A mapping of a whole file. The CPU never reads through it, so a truncation raises no SIGBUS.
pub struct Zones {
    /// The file.
    pub file: Arc<FileStore>,
    /// Its mapping, in whole pages.
    pub memory: Arc<HostMemory>,
}

impl Zones {
    /// Maps `file`.
    pub fn new(file: &Arc<FileStore>) -> Result<Self> {
        let bytes = file.backing.bytes().next_multiple_of(super::probe::page_bytes() as u64);
        let map = MmapOptions::new().len(bytes as usize).map_raw_read_only(file.backing.file());
        let map = map.map_err(|cause| Error::os("cannot map the file", cause))?;
        let zones = Self { file: file.clone(), memory: Arc::new(HostMemory::from_map(map)) };
        // A fault then reads a whole zone, and into one huge page if the file system can. A forked
        // child has no use for the mapping. Both are only advice.
        for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
            zones.advise(0..bytes.div_ceil(ZONE), advice);
        }
        Ok(zones)
    }

    /// The bytes of the mapping that are in `zones`.
    pub fn bytes(&self, zones: Range<u64>) -> Range<u64> {
        zones.start * ZONE..(zones.end * ZONE).min(self.memory.bytes())
    }

    fn advise(&self, zones: Range<u64>, advice: i32) -> bool {
        let Range { start, end } = self.bytes(zones);
        let first = self.memory.pointer(start, end - start);
        // SAFETY: the range is inside the mapping, and none of our advice changes its contents.
        unsafe { libc::madvise(first.cast(), (end - start) as usize, advice) == 0 }
    }

    /// Whether the kernel will say which zones are cached.
    pub fn can_probe(&self) -> bool {
        !matches!(self.file.probe, Probe::None)
    }

    /// Whether all of a zone is in the page cache.
    pub fn is_cached(&self, zone: u64) -> bool {
        let (start, bytes) = (zone * ZONE, self.file.backing.bytes());
        let length = ZONE.min(bytes - start);
        self.file.probe.finds(self.memory.pointer(start, length), start, length)
    }

    /// Reads what is not cached of `zones`, and fills in their page tables. What cannot be read is
    /// left for a command to report.
    pub fn load(&self, zones: Range<u64>) {
        if !self.advise(zones.clone(), libc::MADV_POPULATE_READ) {
            // Linux before 5.14 has only this, which reads little at a time and does not wait.
            for offset in self.bytes(zones).step_by(128 << 10) {
                let advice = PosixFadviseAdvice::POSIX_FADV_WILLNEED;
                let _ = posix_fadvise(self.file.backing.file(), offset as i64, 128 << 10, advice);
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
