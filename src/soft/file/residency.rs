//! Which parts of a file are in the page cache.
//!
//! A system call for each read would cost more than a small copy does. So a table of fixed size
//! remembers the 2 MiB zones that were found wholly cached; only reads elsewhere ask the kernel.
//! The table is a hint: a wrong entry makes a read slow, never wrong.

use std::{
    fs::File,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use memmap2::MmapOptions;
use nix::{
    fcntl::{PosixFadviseAdvice, posix_fadvise},
    sys::statfs::{TMPFS_MAGIC, fstatfs},
};

use super::{Backing, Mapped, mapped::all_cached};

const ZONE: u64 = 2 << 20;
/// Enough for 128 GiB of cached zones, in 512 KiB.
const ENTRIES: u64 = 1 << 16;
const DETAIL_BITS: u32 = 20;
/// Without `mincore`, a zone counts as cached after this many reads in a row were.
const HITS_TO_TRUST: u64 = 8;

/// What is known of a zone. An entry packs the zone's number, this, and a detail.
#[derive(Clone, Copy)]
enum Known {
    /// All of it was cached, in the epoch that the detail gives.
    Cached = 1,
    /// Some of it was not, in the second that the detail gives.
    Missing = 2,
    /// The detail counts reads that found their data.
    Hits = 3,
}

/// How to read a range.
pub enum Presence<'a> {
    /// From the mapping.
    Cached,
    /// From the disk.
    Missing,
    /// Try this descriptor without waiting, and tell [`Residency::note`] how that went.
    Unknown(&'a File),
}

enum Probe {
    /// The file lives in memory.
    Always,
    Mincore,
    /// `mincore` calls every page cached for a process that may not write the file.
    NoWait(File),
}

pub struct Residency {
    probe: Probe,
    table: Box<[AtomicU64]>,
    bytes: u64,
    epoch: AtomicU64,
    opened: Instant,
}

/// No page past the end of a file is cached, so a kernel that says one is tells us nothing.
fn mincore_is_truthful(backing: &Backing) -> bool {
    let past_the_end = (backing.bytes() + (1 << 30)).next_multiple_of(ZONE);
    let map = MmapOptions::new().offset(past_the_end).len(1).map_raw_read_only(backing.file());
    map.and_then(|map| all_cached(map.as_ptr(), 1)).is_ok_and(|cached| !cached)
}

impl Residency {
    pub fn new(backing: &Backing) -> Self {
        let is_file = backing.file().metadata().is_ok_and(|metadata| metadata.is_file());
        let on_tmpfs = fstatfs(backing.file()).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
        let probe = if is_file && on_tmpfs {
            Probe::Always
        } else if !mincore_is_truthful(backing)
            && let Ok(file) = backing.reopen(0)
        {
            // A miss starts a read of its pages. This keeps it from reading ahead too.
            let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
            Probe::NoWait(file)
        } else {
            Probe::Mincore
        };
        let table = (0..ENTRIES).map(|_| AtomicU64::new(0)).collect();
        let (bytes, epoch, opened) = (backing.bytes(), AtomicU64::new(0), Instant::now());
        Self { probe, table, bytes, epoch, opened }
    }

    /// For a range inside the file, of 1 byte to 2 MiB.
    #[inline]
    pub fn classify(&self, map: &Mapped, offset: u64, length: u64) -> Presence<'_> {
        let zones = [offset / ZONE, (offset + length - 1) / ZONE];
        let epoch = self.epoch.load(Relaxed);
        if zones.iter().all(|&zone| self.is(zone, Known::Cached, epoch)) {
            return Presence::Cached;
        }
        let second = self.opened.elapsed().as_secs();
        let recently_missing = |zone| self.is(zone, Known::Missing, second);
        match &self.probe {
            Probe::NoWait(_) if zones.into_iter().any(recently_missing) => {
                return Presence::Missing;
            }
            Probe::NoWait(file) => return Presence::Unknown(file),
            Probe::Mincore if !map.is_cached(offset, length) => return Presence::Missing,
            Probe::Mincore | Probe::Always => {}
        }
        for zone in zones {
            if self.is(zone, Known::Cached, epoch) || recently_missing(zone) {
                continue;
            }
            let (start, length) = (zone * ZONE, ZONE.min(self.bytes - zone * ZONE));
            if map.is_cached(start, length) {
                self.set(zone, Known::Cached, epoch);
                map.populate(start, length);
            } else {
                self.set(zone, Known::Missing, second);
            }
        }
        Presence::Cached
    }

    /// Records whether a read at `offset` found its data without waiting.
    pub fn note(&self, offset: u64, hit: bool) {
        let zone = offset / ZONE;
        let hits =
            (1..HITS_TO_TRUST).find(|&hits| self.is(zone, Known::Hits, hits)).unwrap_or(0) + 1;
        match hit {
            false => self.set(zone, Known::Missing, self.opened.elapsed().as_secs()),
            true if hits < HITS_TO_TRUST => self.set(zone, Known::Hits, hits),
            true => self.set(zone, Known::Cached, self.epoch.load(Relaxed)),
        }
    }

    /// A copy had to wait for the disk, so the cache has lost pages: trust no zone until it is asked
    /// about again.
    pub fn forget(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    fn entry(zone: u64, known: Known, detail: u64) -> u64 {
        (zone << 2 | known as u64) << DETAIL_BITS | detail & ((1 << DETAIL_BITS) - 1)
    }

    fn is(&self, zone: u64, known: Known, detail: u64) -> bool {
        self.table[(zone % ENTRIES) as usize].load(Relaxed) == Self::entry(zone, known, detail)
    }

    fn set(&self, zone: u64, known: Known, detail: u64) {
        self.table[(zone % ENTRIES) as usize].store(Self::entry(zone, known, detail), Relaxed);
    }
}
