//! The pinned zones of one file, and each GPU's map of them.
//!
//! A truncation or a direct write replaces a file's pages, and a pin keeps the old ones. So every call
//! compares the file's version first, and another's change withdraws all pins from the maps. Kernels that
//! started earlier may still read them, so they stay registered until each holder of their [`Pins`] has
//! let go, and nothing is pinned until then.

use std::{
    mem,
    ops::Range,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::budget::Budget;
use crate::{
    Error, Result,
    cuda::{Device, DeviceMemory},
    error,
    file::{StrictVersion, ZONE, Zones},
    log::log,
    nvme::dma::{Guard, Length},
};

/// The share of a memory limit's room that pins may take, by default and when a size was asked for.
const USUAL_PERCENT: u64 = 50;
const MOST_PERCENT: u64 = 90;

/// Each registration, with its budget. A tuple drops in order, so the budget is returned last.
#[derive(Default)]
pub struct Pins(Mutex<(Vec<Guard>, Option<Arc<Budget>>)>);

/// One byte for each zone, in a GPU's memory: 1 if kernels may read the zone in place.
pub type ZoneMap = Arc<DeviceMemory>;

/// What one call may read in place, for as long as it holds this.
pub struct View {
    pub _pins: Arc<Pins>,
    /// The address of the file's first byte, on every GPU, or 0 if nothing may be pinned.
    pub address: u64,
    /// Whether all of the call's range is pinned.
    pub has_all: bool,
    /// How often the file had changed by then.
    pub changes: u64,
}

/// For a graph whose view has not had the latest change of the file `name`.
pub fn changed_under_graph(name: &str) -> Error {
    error!(Invalid, "{name} has changed, so replays just after that may have read its old bytes")
        .with_help("further replays read the new ones")
}

#[derive(Default)]
struct State {
    version: Option<StrictVersion>,
    changes: u64,
    /// Whether our own writes are under way. They are buffered, and so change the pinned pages.
    is_writing: bool,
    pinned: RangeSet<u64>,
    pins: Arc<Pins>,
    /// Those of an earlier version.
    stale: Option<Arc<Pins>>,
    maps: Vec<Weak<DeviceMemory>>,
}

/// How an attempt to pin ended.
#[derive(PartialEq)]
pub enum Pinned {
    All,
    /// The file is changing, or its earlier pins are in use.
    NotNow,
    OverBudget,
}

pub struct ZoneSet {
    pub zones: Zones,
    /// The most bytes to pin, if that was asked for.
    pub limit: Option<u64>,
    state: Mutex<State>,
}

impl State {
    fn mark(&self, zones: &Range<u64>, byte: u8) -> Result<()> {
        let mut maps = self.maps.iter().filter_map(Weak::upgrade);
        maps.try_for_each(|map| map.fill(zones.start, zones.end - zones.start, byte))
    }
}

impl ZoneSet {
    pub fn new(zones: Zones, limit: Option<u64>) -> Self {
        let version = zones.files.strict_version();
        Self { zones, limit, state: Mutex::new(State { version, ..State::default() }) }
    }

    fn count(&self) -> u64 {
        self.zones.memory.bytes().div_ceil(ZONE)
    }

    /// A map for kernels on `device`, which is kept up to date.
    pub fn map_for(&self, device: &Arc<dyn Device>) -> Result<ZoneMap> {
        let map = Arc::new(DeviceMemory::small(device, Length(self.count()))?);
        let mut state = self.state.lock();
        state.pinned.iter().try_for_each(|run| map.fill(run.start, run.end - run.start, 1))?;
        state.maps.retain(|map| map.strong_count() > 0);
        state.maps.push(Arc::downgrade(&map));
        Ok(map)
    }

    fn notice_change(&self, state: &mut State) -> Result<()> {
        let version = self.zones.files.strict_version();
        let length = |version: Option<StrictVersion>| version.map(|version| version.bytes);
        if version == state.version || state.is_writing && length(version) == length(state.version)
        {
            return Ok(());
        }
        if !state.pinned.is_empty() {
            log!(INFO, "{} has changed, which ends its pins", self.zones.files.name());
            state.mark(&(0..self.count()), 0)?;
            state.pinned.clear();
            state.stale = Some(mem::take(&mut state.pins));
        }
        (state.version, state.changes) = (version, state.changes + 1);
        Ok(())
    }

    /// Until `end_writes`, a change of the file that keeps its length is taken for our own.
    pub fn begin_writes(&self) {
        let state = &mut *self.state.lock();
        // If that fails, it is tried again by each read.
        state.is_writing = self.notice_change(state).is_ok();
    }

    /// `has_written` says whether any write reached the file.
    pub fn end_writes(&self, has_written: bool) {
        let state = &mut *self.state.lock();
        if state.is_writing && has_written && self.notice_change(state).is_ok() {
            state.version = self.zones.files.strict_version();
        }
        state.is_writing = false;
    }

    /// Compares the file's version, and then says what is pinned of `zones`.
    pub fn view(&self, zones: &Range<u64>) -> Result<View> {
        let state = &mut *self.state.lock();
        self.notice_change(state)?;
        Ok(View {
            _pins: state.pins.clone(),
            address: if self.limit == Some(0) { 0 } else { self.zones.memory.address() },
            has_all: state.pinned.gaps(zones).next().is_none(),
            changes: state.changes,
        })
    }

    /// The parts of `zones` that are not pinned.
    pub fn gaps(&self, zones: &Range<u64>) -> Vec<Range<u64>> {
        self.state.lock().pinned.gaps(zones).collect()
    }

    pub fn pinned_bytes(&self) -> u64 {
        let sizes = |run: &Range<u64>| self.zones.bytes(run.clone());
        self.state.lock().pinned.iter().map(sizes).map(|bytes| bytes.end - bytes.start).sum()
    }

    pub fn has_stale(&self) -> bool {
        self.state.lock().stale.is_some()
    }

    /// Releases stale pins that nobody holds, which waits for running kernels. Returns whether none
    /// are left.
    pub fn release_stale(&self) -> bool {
        let unused = self.state.lock().stale.take_if(|stale| Arc::strong_count(stale) == 1);
        drop(unused);
        !self.has_stale()
    }

    /// Releases all pins that nobody holds.
    pub fn release_all(&self) {
        let state = mem::take(&mut *self.state.lock());
        drop(state);
    }

    /// Pins as many of `zones` as the budget allows. They must be cached and not pinned. Only one
    /// thread at a time may call this or `release_stale`.
    pub fn pin(&self, device: &dyn Device, mut zones: Range<u64>) -> Result<Pinned> {
        let (version, pins) = {
            let state = &mut *self.state.lock();
            self.notice_change(state)?;
            (state.version.filter(|_| state.stale.is_none()), state.pins.clone())
        };
        // A file that has shrunk would show zeros at its new end.
        let is_whole = |version: &StrictVersion| version.bytes >= self.zones.files.bytes();
        let Some(version) = version.filter(|version| is_whole(version) && version.settles()) else {
            return Ok(Pinned::NotNow);
        };
        let known = pins.0.lock().1.clone();
        let budget = known.map_or_else(|| Budget::open(&version).map(Arc::new), Ok)?;
        let (wanted, left) =
            (zones.end, self.limit.map(|most| most.saturating_sub(self.pinned_bytes())));
        let size = |zones: &Range<u64>| self.zones.bytes(zones.clone()).end - zones.start * ZONE;
        let percent = if self.limit.is_some() { MOST_PERCENT } else { USUAL_PERCENT };
        while left.is_some_and(|left| size(&zones) > left) || !budget.reserve(&zones, percent)? {
            zones.end -= (zones.end - zones.start).div_ceil(2);
            if zones.is_empty() {
                return Ok(Pinned::OverBudget);
            }
        }
        // CUDA holds up other threads' calls while it registers, so the page tables are made first.
        self.zones.load(zones.clone());
        let registered = device.pin_in_place(&self.zones.memory, self.zones.bytes(zones.clone()));
        let mut state = self.state.lock();
        self.notice_change(&mut state)?;
        if state.version != Some(version) || registered.is_err() {
            let is_same = state.version == Some(version);
            drop(state);
            let registered = registered.map(drop);
            budget.release(&zones);
            return if is_same { registered } else { Ok(()) }.map(|()| Pinned::NotNow);
        }
        let held = &mut *pins.0.lock();
        held.0.extend(registered);
        held.1 = Some(budget);
        state.pinned.insert(zones.clone());
        state.mark(&zones, 1)?;
        drop(state);
        Ok(if zones.end == wanted { Pinned::All } else { Pinned::OverBudget })
    }
}
