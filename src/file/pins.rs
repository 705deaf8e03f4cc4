//! The zones of a file set that are pinned in the page cache, for kernels to read in place.
//!
//! Nothing is pinned unless the user asks. Linux cannot reclaim a pinned page, and CUDA releases one only
//! once running kernels have ended. So no rule could give pins back as fast as a job can take memory.
//!
//! A truncation or a direct write replaces a file's pages, and a pin keeps the old ones. So any change by
//! another writer withdraws all pins from the GPUs' maps. Kernels that started earlier may still read them,
//! so they stay registered until each [`PinnedView`] of them has gone, and nothing is pinned until then.

use std::{
    mem,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{Change, FileSet, Stability, StrictGuard, Version, ZONE, mappings::Mappings};
use crate::{
    Result,
    log::log,
    nvme::dma::{Guard, HostMemory},
    system,
};

/// The share of the free memory that the pins of one process may take, whatever size was asked for.
const MOST_PERCENT: u64 = 90;

/// The bytes that this process has pinned. No counter of Linux's shows them.
static PINNED: AtomicU64 = AtomicU64::new(0);

/// A GPU's way to pin host memory.
pub trait Pinner: Send + Sync {
    /// Pins `bytes` of a read-only mapping until the result is dropped.
    fn pin(&self, mapping: &Arc<HostMemory>, bytes: Range<u64>) -> Result<Guard>;
}

/// A GPU's record of the zones that its kernels may read in place.
pub trait ZoneMap: Send + Sync {
    /// Records whether `zones` are pinned.
    fn mark(&self, zones: &Range<u64>, is_pinned: bool) -> Result<()>;
}

/// A part of `PINNED`.
struct Charge(u64);

impl Charge {
    fn new(bytes: u64) -> Option<Self> {
        let most = system::available_memory() / 100 * MOST_PERCENT;
        let add = |pinned: u64| Some(pinned + bytes).filter(|&sum| sum <= most);
        PINNED.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Self(bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.0, Relaxed);
    }
}

/// One run of pinned zones.
struct Registration {
    _guard: Guard,
    _charge: Charge,
}

/// The registrations of one version of the files.
type Generation = Mutex<Vec<Registration>>;

/// What one call may read in place, for as long as it holds this.
pub struct PinnedView {
    _generation: Arc<Generation>,
    /// The address of the set's first byte, on every GPU.
    pub address: u64,
    /// Whether all of the call's bytes are pinned.
    pub has_all: bool,
    /// Whether any of them are.
    pub has_any: bool,
}

#[derive(Default)]
struct PinnedZones {
    /// The version that the pinned pages are of.
    version: Version,
    zones: RangeSet<u64>,
    current: Arc<Generation>,
    /// The registrations of an earlier version, while kernels may read them.
    stale: Option<Arc<Generation>>,
    maps: Vec<Weak<dyn ZoneMap>>,
}

impl PinnedZones {
    fn mark(&self, zones: &Range<u64>, is_pinned: bool) -> Result<()> {
        self.maps.iter().filter_map(Weak::upgrade).try_for_each(|map| map.mark(zones, is_pinned))
    }
}

/// How an attempt to pin ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Pinned,
    /// Another program may be writing the files, or they have shrunk.
    FilesAreChanging,
    /// The pins of an earlier version are still in use.
    NotNow,
    OverLimit,
}

/// The pins of one file set.
pub struct Pins {
    files: Arc<FileSet>,
    mapping: Arc<HostMemory>,
    /// The most bytes to pin.
    limit: u64,
    state: Mutex<PinnedZones>,
    _strict: StrictGuard,
}

impl Pins {
    /// Pins for up to `limit` bytes of `files`. An error says why none can be pinned.
    pub fn new(files: &Arc<FileSet>, limit: u64) -> Result<Self> {
        let mapping = files.zone_mappings()?.zones.clone();
        Ok(Self {
            files: files.clone(),
            mapping,
            limit,
            state: Mutex::default(),
            _strict: files.be_strict(),
        })
    }

    /// The address of the set's first byte, on every GPU.
    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// The number of zones in the set.
    pub fn zone_count(&self) -> u64 {
        self.mapping.bytes().div_ceil(ZONE)
    }

    /// Keeps `map`, in which no zone is marked yet, up to date for as long as it lives.
    pub fn add_map(&self, map: &Arc<dyn ZoneMap>) -> Result<()> {
        let mut state = self.state.lock();
        state.zones.iter().try_for_each(|run| map.mark(run, true))?;
        state.maps.retain(|map| map.strong_count() > 0);
        state.maps.push(Arc::downgrade(map));
        Ok(())
    }

    /// Withdraws all pins if the files may have other pages at `version`.
    pub fn notice(&self, version: Version) -> Result<()> {
        self.withdraw_if_changed(&mut self.state.lock(), version)
    }

    fn withdraw_if_changed(&self, state: &mut PinnedZones, version: Version) -> Result<()> {
        let has_changed = version.since(&state.version) != Change::Same;
        if (has_changed || version.stability == Stability::Unstable) && !state.zones.is_empty() {
            log!(INFO, "{} may have changed, which ends its pins", self.files.name());
            state.mark(&(0..self.zone_count()), false)?;
            state.zones.clear();
            state.stale = Some(mem::take(&mut state.current));
        }
        if has_changed {
            state.version = version;
        }
        Ok(())
    }

    /// What is pinned of `bytes`, as of the last `notice`.
    pub fn view(&self, bytes: &Range<u64>) -> PinnedView {
        let state = self.state.lock();
        let zones = bytes.start / ZONE..bytes.end.div_ceil(ZONE).max(bytes.start / ZONE + 1);
        PinnedView {
            _generation: state.current.clone(),
            address: self.address(),
            has_all: state.zones.gaps(&zones).next().is_none(),
            has_any: state.zones.overlaps(&zones),
        }
    }

    /// The bytes that are pinned now.
    pub fn pinned_bytes(&self) -> u64 {
        let length =
            |run: &Range<u64>| (run.end * ZONE).min(self.mapping.bytes()) - run.start * ZONE;
        self.state.lock().zones.iter().map(length).sum()
    }

    /// The parts of `zones` that are not pinned.
    pub(super) fn gaps(&self, zones: &Range<u64>) -> Vec<Range<u64>> {
        self.state.lock().zones.gaps(zones).collect()
    }

    pub(super) fn has_stale(&self) -> bool {
        self.state.lock().stale.is_some()
    }

    /// Releases stale pins that nobody holds, which waits for running kernels. Returns whether none
    /// are left.
    pub(super) fn release_stale(&self) -> bool {
        let unused = self.state.lock().stale.take_if(|stale| Arc::strong_count(stale) == 1);
        drop(unused);
        !self.has_stale()
    }

    /// Releases all pins that nobody holds.
    pub(super) fn release_all(&self) {
        let state = mem::take(&mut *self.state.lock());
        drop(state);
    }

    /// Shortens `zones` until the limits allow them, and charges them.
    fn charge(&self, mappings: &Mappings, zones: &mut Range<u64>) -> Option<Charge> {
        let left = self.limit.saturating_sub(self.pinned_bytes());
        while !zones.is_empty() {
            let bytes = mappings.bytes_of(zones);
            let length = bytes.end - bytes.start;
            if length <= left
                && let Some(charge) = Charge::new(length)
            {
                return Some(charge);
            }
            zones.end -= (zones.end - zones.start).div_ceil(2);
        }
        None
    }

    /// Pins as many of `wanted` as the limits allow. They must be cached and not pinned. Only one thread
    /// at a time may call this or `release_stale`.
    pub(super) fn pin(&self, gpu: &dyn Pinner, wanted: Range<u64>) -> Result<Outcome> {
        let (mappings, before) = (self.files.zone_mappings()?, self.files.settled_version());
        self.notice(before)?;
        // A file that has shrunk would show zeros at its new end.
        if before.stability == Stability::Unstable || self.files.has_shrunk() {
            return Ok(Outcome::FilesAreChanging);
        }
        if self.has_stale() {
            return Ok(Outcome::NotNow);
        }
        let mut zones = wanted.clone();
        let Some(charge) = self.charge(mappings, &mut zones) else { return Ok(Outcome::OverLimit) };
        // CUDA holds up other threads' calls while it registers, so the page tables are made first.
        mappings.load(&zones);
        let registered = gpu.pin(&self.mapping, mappings.bytes_of(&zones));
        // The version is taken under the lock, so that no call can notice a later one before the marks.
        let mut state = self.state.lock();
        let after = self.files.unverified_version();
        self.withdraw_if_changed(&mut state, after)?;
        if after.since(&before) != Change::Same || after.stability == Stability::Unstable {
            // Dropping the registration waits for kernels, which calls must not do behind the lock.
            drop(state);
            return Ok(Outcome::FilesAreChanging);
        }
        state.current.lock().push(Registration { _guard: registered?, _charge: charge });
        state.zones.insert(zones.clone());
        state.mark(&zones, true)?;
        Ok(if zones == wanted { Outcome::Pinned } else { Outcome::OverLimit })
    }
}
