//! Which parts of a file are in the page cache.
//!
//! A system call for each read would cost more than a small copy does. So a table of fixed size
//! remembers the 2 MiB zones that were found wholly cached; only reads elsewhere ask the kernel.
//! The table is a hint: a wrong entry makes a read slow, never wrong.

use std::{
    cell::Cell,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::sys::resource::{UsageWho, getrusage};

use super::{Run, ZONE, mapping::Mapping, probe::Probe};

/// Enough for 2 TiB of cached zones, in 8 MiB.
const MOST_ENTRIES: u64 = 1 << 20;
/// Copies that take less time than this have not waited for a disk.
const SHORTEST_FAULT: Duration = Duration::from_micros(100);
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    /// From the mapping.
    Cached,
    /// From the disk.
    Missing,
    /// Try a read that does not wait, and tell [`Residency::note`] how that went.
    Unknown,
    /// The kernel will not say. A plain read finds it if it is cached.
    Hidden,
}

pub struct Residency {
    table: Box<[AtomicU64]>,
    bytes: u64,
    epoch: AtomicU64,
    opened: Instant,
}

thread_local! {
    /// How often this thread had waited for a page from the disk, when it last asked.
    static MAJOR_FAULTS: Cell<i64> = const { Cell::new(0) };
}

impl Residency {
    /// For a file of `bytes`.
    pub fn new(bytes: u64) -> Self {
        let entries = bytes.div_ceil(ZONE).next_power_of_two().min(MOST_ENTRIES);
        let table = (0..entries).map(|_| AtomicU64::new(0)).collect();
        Self { table, bytes, epoch: AtomicU64::new(0), opened: Instant::now() }
    }

    /// Whether the zones of these addresses were wholly cached when they were last asked about.
    #[inline]
    pub fn is_known_cached(&self, addresses: &Range<u64>) -> bool {
        let epoch = self.epoch.load(Relaxed);
        let mut zones = addresses.start / ZONE..addresses.end.div_ceil(ZONE);
        zones.all(|zone| self.is(zone, Known::Cached, epoch))
    }

    /// Whether [`Residency::is_known_cached`] holds for all of `runs`.
    pub fn are_known_cached(&self, runs: &[Run]) -> bool {
        let epoch = self.epoch.load(Relaxed);
        runs.iter().all(|run| {
            let (zone, last) = (run.offset / ZONE, (run.offset + run.bytes - 1) / ZONE);
            self.is(zone, Known::Cached, epoch)
                && (zone == last || self.is_known_cached(&run.range()))
        })
    }

    /// Comes after copies that took `time`. If this thread has waited for the disk, the cache has lost pages,
    /// and no zone is trusted until it is asked about again.
    pub fn after_copies(&self, time: Duration) {
        if time >= SHORTEST_FAULT {
            self.check_for_faults();
        }
    }

    /// Does what `after_copies` does, for copies that were not timed.
    pub fn check_for_faults(&self) {
        let faults = getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |it| it.major_page_faults());
        if MAJOR_FAULTS.try_with(|known| known.replace(faults) != faults).unwrap_or(false) {
            self.epoch.fetch_add(1, Relaxed);
        }
    }

    /// For a range inside one file, which is not empty.
    #[inline]
    pub fn classify(&self, probe: Probe, map: &Mapping, offset: u64, length: u64) -> Presence {
        if self.is_known_cached(&(offset..offset + length)) {
            return Presence::Cached;
        }
        let zones = offset / ZONE..(offset + length).div_ceil(ZONE);
        let epoch = self.epoch.load(Relaxed);
        let second = self.opened.elapsed().as_secs();
        let recently_missing = |zone| self.is(zone, Known::Missing, second);
        match probe {
            Probe::None => return Presence::Hidden,
            Probe::NoWait if zones.clone().any(recently_missing) => {
                return Presence::Missing;
            }
            Probe::NoWait => return Presence::Unknown,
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

    fn entry(zone: u64, known: Known, detail: u64) -> u64 {
        (zone << 2 | known as u64) << DETAIL_BITS | detail & ((1 << DETAIL_BITS) - 1)
    }

    #[inline]
    fn is(&self, zone: u64, known: Known, detail: u64) -> bool {
        self.table[zone as usize & (self.table.len() - 1)].load(Relaxed)
            == Self::entry(zone, known, detail)
    }

    fn set(&self, zone: u64, known: Known, detail: u64) {
        self.table[zone as usize & (self.table.len() - 1)]
            .store(Self::entry(zone, known, detail), Relaxed);
    }
}
