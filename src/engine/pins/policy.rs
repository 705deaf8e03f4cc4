//! When a file is read into the page cache and pinned there, and the thread that does it.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{
    View, ZoneMap,
    zone_set::{Pinned, ZoneSet},
};
use crate::{
    Error, Result,
    cuda::Device,
    error,
    file::{PageCache, ZONE, Zones},
    log::log,
    nvme::volume::Volume,
    system,
    units::Bytes,
    wait::{self, Backoff},
};

/// The zones in one CUDA registration. Fewer are slower, and pinning this many takes less
/// time than making queues.
const RUN_ZONES: u64 = 32;
/// A disk reads this much in order for the price of one small read.
const SMALL_READ_COST: u64 = 32 << 10;
/// Zones that could not be pinned are tried again by a call that comes this much later.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How soon a change of the file reaches the replays of a graph.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long closing waits for a read into the page cache.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The bytes that the open drives of this process have chosen to read into the page cache.
static FILLED: AtomicU64 = AtomicU64::new(0);

/// What a call is about to read.
pub struct Demand {
    /// The bytes of its table, or just those that it reads.
    pub range: Range<u64>,
    /// How many rows it wants, and their size. Without rows it reads all of the range.
    pub rows: Option<(u64, u64)>,
    /// Whether it waits for its data anyway.
    pub waits: bool,
}

struct Job {
    zones: Range<u64>,
    fills: bool,
    pins_for: Option<Arc<dyn Device>>,
}

#[derive(Default)]
struct History {
    /// Zones that a GPU has read as part of a byte range. They are pinned at their second read.
    read: RangeSet<u64>,
    filled: RangeSet<u64>,
    /// Our part of `FILLED`.
    filled_bytes: u64,
    /// What small reads have cost since the last fill, in bytes of a large one.
    spent: u64,
    /// Zones that are not tried again until `RETRY_INTERVAL` after `last_job`.
    tried: RangeSet<u64>,
    last_job: Option<Instant>,
    jobs: VecDeque<Job>,
    has_thread: bool,
    has_watcher: bool,
    /// Why pinning has stopped: for good, and for now.
    refusal: Option<String>,
    shortfall: Option<String>,
}

struct Shared {
    set: ZoneSet,
    history: Mutex<History>,
    /// Held while a run is filled and pinned.
    working: Mutex<()>,
    is_closed: AtomicBool,
}

/// The tier of one open file. Dropping it releases the pins.
pub struct PageTier(Arc<Shared>);

fn zones_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / ZONE..bytes.end.div_ceil(ZONE).max(bytes.start / ZONE + 1)
}

fn covers(set: &RangeSet<u64>, zones: &Range<u64>) -> bool {
    set.gaps(zones).next().is_none()
}

impl PageTier {
    /// The tier of a volume of files that may pin `limit` bytes. An error says why it has none.
    pub fn open(volume: &Volume, limit: Option<u64>) -> Result<Option<Arc<Self>>> {
        let Some(files) = volume.contents().next() else { return Ok(None) };
        if !volume.is_identity() {
            return Err(error!(Unsupported, "it is a stripe"));
        }
        let zones = Zones::new(files)?;
        let (set, (history, working, is_closed)) = (ZoneSet::new(zones, limit), Default::default());
        Ok(Some(Arc::new(Self(Arc::new(Shared { set, history, working, is_closed })))))
    }

    /// Comes before each read, by `device` or else the CPU. It may fill and pin now, or start to.
    pub fn prepare(&self, device: Option<&Arc<dyn Device>>, demand: &Demand) -> Result<View> {
        let (shared, zones) = (&self.0, zones_of(&demand.range));
        let view = shared.set.view(&zones)?;
        if view.has_all || demand.range.is_empty() {
            return Ok(view);
        }
        let Some((job, is_urgent)) = shared.plan(device, demand) else { return Ok(view) };
        if is_urgent {
            return shared.run(&job).and_then(|()| shared.set.view(&zones));
        }
        let history = &mut *shared.history.lock();
        history.jobs.push_back(job);
        if !history.has_thread {
            let own = shared.clone();
            // Without a thread, reads go on as commands.
            history.has_thread = spawn(move || own.serve()).is_ok();
        }
        Ok(view)
    }

    /// Reads `bytes` into the page cache, and pins them for `device`.
    pub fn warm(&self, device: Option<&Arc<dyn Device>>, bytes: &Range<u64>) -> Result<()> {
        let (length, room) = (bytes.end - bytes.start, system::available_memory());
        if length > room {
            let (length, room) = (Bytes(length), Bytes(room));
            return Err(error!(OutOfMemory, "cannot keep {length} in the {room} of free memory"));
        }
        if bytes.is_empty() {
            return Ok(());
        }
        self.current()?;
        let pins_for = device.filter(|_| self.0.may_pin(&self.0.history.lock())).cloned();
        self.0.run(&Job { zones: zones_of(bytes), fills: true, pins_for })
    }

    /// Until `end_writes`, a change of the file that keeps its length ends no pins.
    pub fn begin_writes(&self) {
        self.0.set.begin_writes();
    }

    /// `has_written` says whether any write reached the file.
    pub fn end_writes(&self, has_written: bool) {
        self.0.set.end_writes(has_written);
    }

    /// Compares the file's version, and returns the pins that it has now.
    pub fn current(&self) -> Result<View> {
        self.0.set.view(&(0..1))
    }

    /// From now on, notices a change of the file with no call. A graph's replays make none.
    pub fn watch(&self) -> Result<()> {
        let (history, weak) = (&mut *self.0.history.lock(), Arc::downgrade(&self.0));
        if history.has_watcher {
            return Ok(());
        }
        spawn(move || {
            let check = |shared: Arc<Shared>| drop(shared.set.view(&(0..1)));
            while weak.upgrade().map(check).is_some() {
                thread::sleep(WATCH_INTERVAL);
            }
        })?;
        history.has_watcher = true;
        Ok(())
    }

    pub fn map_for(&self, device: &Arc<dyn Device>) -> Result<ZoneMap> {
        self.0.set.map_for(device)
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.0.set.pinned_bytes()
    }

    /// Why cached zones are not read in place, if some are not.
    pub fn obstacle(&self) -> Option<String> {
        let history = self.0.history.lock();
        history.refusal.clone().or(history.shortfall.clone())
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name("nvm-page-cache".into()).spawn(work);
    thread.map(drop).map_err(|cause| Error::os("cannot start the page cache's thread", cause))
}

impl Shared {
    fn may_pin(&self, history: &History) -> bool {
        self.set.limit != Some(0) && history.refusal.is_none()
    }

    /// What is worth doing for a call, and whether the call should wait for that.
    fn plan(&self, device: Option<&Arc<dyn Device>>, demand: &Demand) -> Option<(Job, bool)> {
        let (zones, history) = (zones_of(&demand.range), &mut *self.history.lock());
        let length = demand.range.end - demand.range.start;
        let is_reread = demand.rows.is_some() || covers(&history.read, &zones);
        let cost = match demand.rows {
            Some((rows, bytes)) => rows.saturating_mul(bytes.max(SMALL_READ_COST)),
            None if length >= ZONE => length,
            None => 0,
        };
        if demand.rows.is_none() && device.is_some() {
            history.read.insert(zones.clone());
        }
        history.spent = history.spent.saturating_add(cost);
        let is_due = match self.set.zones.files.page_cache() {
            PageCache::Auto => history.spent >= length,
            policy => policy == PageCache::Fill,
        };
        let (mut fills, mut is_cold) =
            (cost > 0 && is_due && !covers(&history.filled, &zones), false);
        if fills {
            let step = (zones.end - zones.start).div_ceil(16) as usize;
            is_cold = !zones.clone().step_by(step).all(|zone| self.set.zones.is_cached(zone));
            fills = FILLED.load(Relaxed) + length <= system::available_memory() / 2;
            history.spent = 0;
        }
        if fills {
            let new = if is_cold { length } else { 0 };
            history.filled.insert(zones.clone());
            history.filled_bytes += new;
            FILLED.fetch_add(new, Relaxed);
        }
        if !history.has_thread && history.last_job.is_some_and(|it| it.elapsed() > RETRY_INTERVAL) {
            history.tried.clear();
        }
        let pins_for = device.filter(|_| is_reread && self.may_pin(history)).cloned();
        if !fills && (pins_for.is_none() || covers(&history.tried, &zones)) {
            return None;
        }
        if pins_for.is_some() {
            history.tried.insert(zones.clone());
        }
        history.last_job = Some(Instant::now());
        let is_urgent = if fills && is_cold {
            demand.waits && cost >= length
        } else {
            zones.end - zones.start <= RUN_ZONES
        };
        // Releasing stale pins waits for kernels, which may be waiting for the caller.
        let is_urgent = is_urgent && !history.has_thread && !self.set.has_stale();
        Some((Job { zones, fills, pins_for }, is_urgent))
    }

    fn serve(&self) {
        loop {
            let mut history = self.history.lock();
            let Some(job) = history.jobs.pop_front() else {
                (history.has_thread, history.last_job) = (false, Some(Instant::now()));
                return;
            };
            drop(history);
            // It fails only if it is interrupted, which this thread never is.
            let _ = self.run(&job);
        }
    }

    fn run(&self, job: &Job) -> Result<()> {
        let mut device = job.pins_for.as_deref();
        for first in job.zones.clone().step_by(RUN_ZONES as usize) {
            let _working = wait::lock(&self.working)?;
            wait::check_interrupt()?;
            // Stale pins hold memory, so they go before anything is read.
            device = device.filter(|_| self.set.release_stale());
            if self.is_closed.load(Relaxed) || device.is_none() && !job.fills {
                break;
            }
            for gap in self.set.gaps(&(first..job.zones.end.min(first + RUN_ZONES))) {
                let mut cached = self.cached(&gap);
                if job.fills && !covers(&cached, &gap) && !self.set.zones.files.is_in_memory() {
                    self.set.zones.fill(gap.clone());
                    cached = self.cached(&gap);
                }
                device =
                    device.filter(|&device| cached.into_iter().all(|run| self.pin(device, run)));
            }
        }
        Ok(())
    }

    fn cached(&self, zones: &Range<u64>) -> RangeSet<u64> {
        let cached = zones.clone().filter(|&zone| self.set.zones.is_cached(zone));
        cached.map(|zone| zone..zone + 1).collect()
    }

    /// Returns whether it is worth pinning more.
    fn pin(&self, device: &dyn Device, zones: Range<u64>) -> bool {
        let (result, name) = (self.set.pin(device, zones), self.set.zones.files.name());
        let pinned = Bytes(self.set.pinned_bytes());
        let history = &mut *self.history.lock();
        match &result {
            Ok(Pinned::NotNow) => {}
            Ok(Pinned::All) => history.shortfall = None,
            Ok(Pinned::OverBudget) => {
                let why = format!("the budget for pins ends at {pinned} of it; `pin` sets another");
                if history.shortfall.replace(why).is_none() {
                    log!(INFO, "the budget for pins ends at {pinned} of {name}");
                }
            }
            Err(error) => {
                log!(WARN, "cannot pin {name} for the GPU: {}", error.message());
                history.refusal = Some(error.message().into());
            }
        }
        matches!(result, Ok(Pinned::All))
    }
}

impl Drop for PageTier {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
        self.0.history.lock().jobs.clear();
        // A thread that is stuck in the file system is left behind, and releases the rest.
        Backoff::SLEEP.until(CLOSE_TIMEOUT, || Arc::strong_count(&self.0) == 1);
        self.0.set.release_all();
        FILLED.fetch_sub(self.0.history.lock().filled_bytes, Relaxed);
    }
}
