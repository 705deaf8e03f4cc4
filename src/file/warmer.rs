//! The thread that reads a file set into the page cache, and pins it there.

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

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{Access, FileSet, Pinner, Pins, ZONE, health, pins::Outcome};
use crate::{
    Error, Result, error,
    log::log,
    system,
    units::Bytes,
    wait::{self, Backoff},
};

/// A disk needs several large reads in flight, and each thread waits for one.
pub const FILL_THREADS: u64 = 4;
/// The zones in one CUDA registration. Fewer are slower, and pinning this many takes less time than
/// making queues.
const RUN_ZONES: u64 = 32;
/// How many zones speak for a table in the question whether it is cached.
const SAMPLES: u64 = 16;
/// Zones that could not be pinned are tried again by a call that comes this much later.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long closing waits for a read into the page cache.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

struct Task {
    zones: Range<u64>,
    fills: bool,
    pins_for: Option<Arc<dyn Pinner>>,
    /// Gets a message when the task has ended.
    done: Sender<()>,
}

/// What decides whether a call waits for the task that it has started.
#[derive(Clone, Copy, Default)]
struct Urgency {
    /// The task reads from the disk.
    is_cold: bool,
    /// The call waits for its data anyway, and its own reads would cost as much as the task's.
    is_as_costly: bool,
    /// The task pins no more than one run.
    is_short_pin: bool,
    /// Earlier tasks come first, or stale pins must be released. That waits for kernels, which may be
    /// waiting for the caller.
    is_held_up: bool,
}

impl Urgency {
    fn is_worth_the_wait(self) -> bool {
        !self.is_held_up && if self.is_cold { self.is_as_costly } else { self.is_short_pin }
    }
}

#[derive(Default)]
struct Schedule {
    tasks: VecDeque<Task>,
    has_thread: bool,
    /// Zones that a GPU has read as part of a byte range. They are pinned at their second read.
    read: RangeSet<u64>,
    /// Zones that are not tried again until `RETRY_INTERVAL` after `last_task`.
    tried: RangeSet<u64>,
    last_task: Option<Instant>,
    /// Why the GPU pins nothing, for good.
    refusal: Option<String>,
    /// Why the last attempt pinned less than it was asked to.
    shortfall: Option<String>,
}

struct Shared {
    files: Arc<FileSet>,
    pins: Option<Pins>,
    schedule: Mutex<Schedule>,
    /// How many runs of zones the thread has finished, which shows that it is not stuck.
    runs: AtomicU64,
    is_closed: AtomicBool,
}

/// Fills and pins one file set. Dropping it releases the pins.
pub struct Warmer {
    shared: Arc<Shared>,
    timeout: Duration,
}

fn covers(set: &RangeSet<u64>, zones: &Range<u64>) -> bool {
    set.gaps(zones).next().is_none()
}

impl Warmer {
    /// A warmer that may pin `pin_bytes`, and whose waits end once the disk has done nothing for
    /// `timeout`. An error says why the set's zones can be neither filled nor pinned.
    pub fn new(files: &Arc<FileSet>, pin_bytes: u64, timeout: Duration) -> Result<Self> {
        files.zone_mappings()?;
        let (mut pins, mut schedule) = (None, Schedule::default());
        if pin_bytes > 0 && files.is_packed() {
            schedule.refusal = Some("its files do not follow each other in whole pages".into());
        } else if pin_bytes > 0 {
            pins = Some(Pins::new(files, pin_bytes)?);
        }
        let shared = Shared {
            files: files.clone(),
            pins,
            schedule: Mutex::new(schedule),
            runs: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        };
        Ok(Self { shared: Arc::new(shared), timeout })
    }

    /// The pins, if any were asked for.
    pub fn pins(&self) -> Option<&Pins> {
        self.shared.pins.as_ref()
    }

    /// Why cached zones are not pinned, if some are not.
    pub fn obstacle(&self) -> Option<String> {
        let schedule = self.shared.schedule.lock();
        schedule.refusal.clone().or(schedule.shortfall.clone())
    }

    /// Comes before each read, by `gpu` or else the CPU. It may fill and pin now, or start to. `waits`
    /// says whether the call waits for its data.
    pub fn prepare(
        &self,
        gpu: Option<Arc<dyn Pinner>>,
        access: &Access,
        waits: bool,
    ) -> Result<()> {
        if access.bytes().is_empty() {
            return Ok(());
        }
        let files = &self.shared.files;
        let access = &access.among(files.descriptors.layout.addresses_around(access.bytes()));
        let zones = access.zones();
        let (mut fills, mut is_cold) = (false, false);
        if files.policy.is_fill_due(access) {
            let step = (zones.end - zones.start).div_ceil(SAMPLES);
            is_cold = !zones.clone().step_by(step as usize).all(|zone| files.is_zone_cached(zone));
            let is_known_cached = !is_cold && step == 1;
            fills = files.policy.admits_fill(access, is_cold) && !is_known_cached;
        }
        let pins_for = gpu.filter(|_| self.is_pin_due(access, fills));
        if !fills && pins_for.is_none() {
            return Ok(());
        }
        let urgency = Urgency {
            is_cold: fills && is_cold,
            is_as_costly: waits && access.cost() >= access.length(),
            is_short_pin: pins_for.is_some() && zones.end - zones.start <= RUN_ZONES,
            is_held_up: self.shared.schedule.lock().has_thread
                || self.pins().is_some_and(Pins::has_stale),
        };
        // Without a thread, or with a stuck one, the call reads its bytes by itself.
        if let Ok(done) = self.start(zones, fills, pins_for)
            && urgency.is_worth_the_wait()
        {
            self.wait(&done)?;
        }
        Ok(())
    }

    /// Records a GPU's `access`, and returns whether to pin its zones now.
    fn is_pin_due(&self, access: &Access, fills: bool) -> bool {
        let Some(pins) = self.pins() else { return false };
        let (schedule, zones) = (&mut *self.shared.schedule.lock(), access.zones());
        if matches!(access, Access::Range(_)) && !covers(&schedule.read, &zones) {
            schedule.read.insert(zones);
            return false;
        }
        if !schedule.has_thread
            && schedule.last_task.is_some_and(|it| it.elapsed() > RETRY_INTERVAL)
        {
            schedule.tried.clear();
        }
        let is_new = fills || !covers(&schedule.tried, &zones);
        if schedule.refusal.is_some() || !is_new || pins.gaps(&zones).is_empty() {
            return false;
        }
        schedule.tried.insert(zones);
        true
    }

    /// Reads `bytes` into the page cache, and pins them for `gpu` if pins were asked for.
    pub fn warm(&self, gpu: Option<Arc<dyn Pinner>>, bytes: &Range<u64>) -> Result<()> {
        let (length, room) = (bytes.end - bytes.start, system::available_memory());
        if length > room && !self.shared.files.is_in_memory() {
            let (length, room) = (Bytes(length), Bytes(room));
            return Err(error!(OutOfMemory, "cannot keep {length} in the {room} of free memory"));
        }
        if bytes.is_empty() {
            return Ok(());
        }
        let bytes = self.shared.files.descriptors.layout.addresses_around(bytes);
        let may_pin = self.pins().is_some() && self.shared.schedule.lock().refusal.is_none();
        let done = self.start(
            bytes.start / ZONE..bytes.end.div_ceil(ZONE),
            true,
            gpu.filter(|_| may_pin),
        )?;
        if self.wait(&done)? { Ok(()) } else { Err(health::stuck()) }
    }

    fn start(
        &self,
        zones: Range<u64>,
        fills: bool,
        pins_for: Option<Arc<dyn Pinner>>,
    ) -> Result<Receiver<()>> {
        let mut schedule = self.shared.schedule.lock();
        if !schedule.has_thread {
            let (shared, builder) =
                (self.shared.clone(), thread::Builder::new().name("nvm-page-cache".into()));
            let started = builder.spawn(move || shared.serve());
            started.map_err(|cause| Error::os("cannot start the page cache's thread", cause))?;
            schedule.has_thread = true;
        }
        let (done, receiver) = crossbeam_channel::bounded(1);
        schedule.tasks.push_back(Task { zones, fills, pins_for, done });
        Ok(receiver)
    }

    /// Waits for a task for as long as the thread gets on. Returns whether the task has ended.
    fn wait(&self, done: &Receiver<()>) -> Result<bool> {
        loop {
            let runs = self.shared.runs.load(Relaxed);
            if wait::receive(done, self.timeout)?.is_some() {
                return Ok(true);
            }
            if self.shared.runs.load(Relaxed) == runs {
                return Ok(false);
            }
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut schedule = self.schedule.lock();
        let mut ended = None::<Task>;
        loop {
            let next = schedule.tasks.pop_front();
            (schedule.has_thread, schedule.last_task) = (next.is_some(), Some(Instant::now()));
            drop(schedule);
            // The schedule is up to date by now, for the next call of a caller that has waited.
            if let Some(task) = ended {
                let _ = task.done.send(());
            }
            let Some(task) = next else { return };
            self.run(&task);
            (ended, schedule) = (Some(task), self.schedule.lock());
        }
    }

    fn run(&self, task: &Task) {
        let mut pinning = self.pins.as_ref().zip(task.pins_for.as_deref());
        for first in task.zones.clone().step_by(RUN_ZONES as usize) {
            // Stale pins hold memory, so they go before anything is read.
            pinning = pinning.filter(|(pins, _)| pins.release_stale());
            if self.is_closed.load(Relaxed) || pinning.is_none() && !task.fills {
                return;
            }
            let run = first..task.zones.end.min(first + RUN_ZONES);
            let gaps = self.pins.as_ref().map_or_else(|| vec![run.clone()], |pins| pins.gaps(&run));
            for gap in gaps {
                let mut cached = self.cached(&gap);
                if task.fills && !covers(&cached, &gap) && !self.files.is_in_memory() {
                    self.fill(&gap);
                    cached = self.cached(&gap);
                }
                pinning = pinning.filter(|&(pins, gpu)| {
                    cached.into_iter().all(|zones| self.pin(pins, gpu, zones))
                });
            }
            self.runs.fetch_add(1, Relaxed);
        }
    }

    fn cached(&self, zones: &Range<u64>) -> RangeSet<u64> {
        let cached = zones.clone().filter(|&zone| self.files.is_zone_cached(zone));
        cached.map(|zone| zone..zone + 1).collect()
    }

    /// Reads `zones` into the page cache, on several threads.
    fn fill(&self, zones: &Range<u64>) {
        let Some(mappings) = self.files.mappings() else { return };
        let share = (zones.end - zones.start).div_ceil(FILL_THREADS);
        thread::scope(|threads| {
            for first in zones.clone().step_by(share as usize) {
                let load = move || mappings.load(&(first..zones.end.min(first + share)));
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

    /// Pins `zones`, and returns whether it is worth pinning more.
    fn pin(&self, pins: &Pins, gpu: &dyn Pinner, zones: Range<u64>) -> bool {
        let (outcome, name) = (pins.pin(gpu, zones), self.files.name());
        let pinned = Bytes(pins.pinned_bytes());
        let schedule = &mut *self.schedule.lock();
        match &outcome {
            Ok(Outcome::NotNow) => {}
            Ok(Outcome::Pinned) => schedule.shortfall = None,
            Ok(Outcome::FilesAreChanging) => {
                schedule.shortfall =
                    Some("it has shrunk, or another program may be writing it".into());
            }
            Ok(Outcome::OverLimit) => {
                let why = format!("the budget for pins ends at {pinned} of it; `pin` sets another");
                if schedule.shortfall.replace(why).is_none() {
                    log!(INFO, "the budget for pins ends at {pinned} of {name}");
                }
            }
            Err(error) => {
                log!(WARN, "cannot pin {name} for the GPU: {}", error.message());
                schedule.refusal = Some(error.message().into());
            }
        }
        matches!(outcome, Ok(Outcome::Pinned))
    }
}

impl Drop for Warmer {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        // A thread that is stuck in the file system is left behind, and releases the rest.
        Backoff::SLEEP.until(CLOSE_TIMEOUT, || Arc::strong_count(&self.shared) == 1);
        if let Some(pins) = self.pins() {
            pins.release_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_only_for_a_task_that_costs_it_little() {
        let none = Urgency::default();
        let cases = [
            (none, false),
            (Urgency { is_short_pin: true, ..none }, true),
            (Urgency { is_short_pin: true, is_held_up: true, ..none }, false),
            (Urgency { is_short_pin: true, is_cold: true, ..none }, false),
            (Urgency { is_cold: true, is_as_costly: true, ..none }, true),
            (Urgency { is_as_costly: true, ..none }, false),
        ];
        for (number, (urgency, waits)) in cases.into_iter().enumerate() {
            assert_eq!(urgency.is_worth_the_wait(), waits, "case {number}");
        }
    }
}
