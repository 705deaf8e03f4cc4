//! A worker, as the thread that polls it and the controller that owns it share it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::{BusMap, worker::Worker};
use crate::file::Disk;

/// A disk whose reads take this long is the limit. More threads would only contend for its queue.
const SATURATED: Duration = Duration::from_millis(1);

/// What a poll found.
#[derive(Default)]
pub struct Polled {
    pub was_busy: bool,
    /// When the next delayed command is due.
    pub due: Option<u64>,
    /// Whether it was busy with work that more threads would speed up.
    pub wants_cpu: bool,
    /// While a saturated disk has its commands, how long a recent one took.
    pub disk_latency: Option<Duration>,
    /// The time that it waited for room in a disk's queue.
    pub blocked: Duration,
}

impl Polled {
    /// What two polls found together.
    pub fn and(self, other: Self) -> Self {
        Self {
            was_busy: self.was_busy || other.was_busy,
            wants_cpu: self.wants_cpu || other.wants_cpu,
            blocked: self.blocked + other.blocked,
            due: self.due.into_iter().chain(other.due).min(),
            disk_latency: self.disk_latency.into_iter().chain(other.disk_latency).min(),
        }
    }
}

pub struct Slot {
    /// Gone once the controller has been dropped.
    worker: Mutex<Option<Worker>>,
    /// How many users of its controller are between `begin_io` and `end_io`.
    pub users: Arc<AtomicU32>,
    /// The most threads that its drive wants.
    pub threads: usize,
    /// Whether it has ever had a queue.
    pub is_used: AtomicBool,
    /// Whether the pool polls it. It changes under the pool's lock.
    pub is_listed: AtomicBool,
    /// Whether it was alerted or busy since `is_dormant` last asked.
    pub is_recent: AtomicBool,
    is_closed: AtomicBool,
    /// Mappings that the worker could not be given, because it was stuck in a page fault or a call.
    /// Until it takes them it keeps its old ones, and so their memory.
    missed_map: Mutex<Option<Arc<BusMap>>>,
    /// Whether there are any. It spares each poll a lock.
    has_missed: AtomicBool,
}

impl Slot {
    pub fn new(worker: Worker, users: Arc<AtomicU32>, threads: usize) -> Self {
        let (is_used, is_listed, is_recent, is_closed, missed_map, has_missed) = Default::default();
        let worker = Mutex::new(Some(worker));
        Self {
            worker,
            users,
            threads,
            is_used,
            is_listed,
            is_recent,
            is_closed,
            missed_map,
            has_missed,
        }
    }

    fn caught_up<'a>(
        &self,
        guard: MutexGuard<'a, Option<Worker>>,
    ) -> Option<MappedMutexGuard<'a, Worker>> {
        let mut worker = MutexGuard::try_map(guard, Option::as_mut).ok()?;
        if self.has_missed.load(Relaxed) {
            let mut missed = self.missed_map.lock();
            self.has_missed.store(false, Relaxed);
            missed.take().into_iter().for_each(|map| worker.map = map);
        }
        Some(worker)
    }

    /// The worker, with the newest mappings, unless it is stuck.
    pub fn lock_within(&self, time: Duration) -> Option<MappedMutexGuard<'_, Worker>> {
        self.caught_up(self.worker.try_lock_for(time)?)
    }

    /// Gives the worker new mappings, now or once it is no longer stuck.
    pub fn remap(&self, map: &Arc<BusMap>, timeout: Duration) {
        // A worker that has been waited for in vain is not waited for again.
        let time = if self.has_missed.load(Relaxed) { Duration::ZERO } else { timeout };
        if let Some(mut worker) = self.lock_within(time) {
            worker.map = map.clone();
        } else {
            let mut missed = self.missed_map.lock();
            *missed = Some(map.clone());
            self.has_missed.store(true, Relaxed);
        }
    }

    /// Does what can be done now, unless another thread has the worker.
    pub fn poll(&self, clock: &dyn Fn() -> u64) -> Polled {
        let Some(mut worker) = self.worker.try_lock().and_then(|it| self.caught_up(it)) else {
            return Polled::default();
        };
        let was_busy = worker.poll(clock);
        let Disk { latency, blocked } = worker.disk();
        let disk_latency = latency.filter(|&latency| latency >= SATURATED);
        let wants_cpu = was_busy && disk_latency.is_none();
        let polled = Polled { was_busy, wants_cpu, due: worker.next_due(), disk_latency, blocked };
        drop(worker);
        if polled.was_busy {
            self.is_recent.store(true, Relaxed);
        }
        if self.is_closed.load(Relaxed) {
            self.close(Duration::ZERO);
        }
        polled
    }

    /// Whether nothing has happened since the last call, and nothing can until it is alerted.
    pub fn is_dormant(&self) -> bool {
        let is_quiet = !self.is_recent.swap(false, Relaxed) && self.users.load(Relaxed) == 0;
        let is_idle =
            |worker: MutexGuard<'_, Option<Worker>>| worker.as_ref().is_none_or(Worker::is_idle);
        is_quiet && self.worker.try_lock_for(Duration::from_micros(100)).is_some_and(is_idle)
    }

    /// Drops the worker, and with it the store. If it is stuck, its thread does that later.
    pub fn close(&self, timeout: Duration) {
        self.is_closed.store(true, Relaxed);
        self.users.store(0, Relaxed);
        let worker = self.worker.try_lock_for(timeout).and_then(|mut worker| worker.take());
        drop(worker);
    }
}
