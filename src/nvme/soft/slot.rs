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
use crate::{
    file::Disk,
    poll::{Listing, Pollable, Polled},
};

pub struct Slot {
    /// Gone once the controller has been dropped.
    worker: Mutex<Option<Worker>>,
    /// How many users of its controller are between `begin_io` and `end_io`.
    pub users: Arc<AtomicU32>,
    listing: Listing,
    /// Whether it has ever had a queue.
    pub is_used: AtomicBool,
    /// Whether it was alerted or busy since it was last supervised.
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
        Self {
            worker: Mutex::new(Some(worker)),
            users,
            listing: Listing::new(threads),
            is_used: AtomicBool::new(false),
            is_recent: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            missed_map: Mutex::default(),
            has_missed: AtomicBool::new(false),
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

    /// Drops the worker, and with it the store. If it is stuck, its thread does that later.
    pub fn close(&self, timeout: Duration) {
        self.is_closed.store(true, Relaxed);
        self.users.store(0, Relaxed);
        let worker = self.worker.try_lock_for(timeout).and_then(|mut worker| worker.take());
        drop(worker);
    }
}

impl Pollable for Slot {
    /// Does what can be done now, unless another thread has the worker.
    fn poll(&self, clock: &dyn Fn() -> u64) -> Polled {
        let Some(mut worker) = self.worker.try_lock().and_then(|it| self.caught_up(it)) else {
            return Polled::default();
        };
        let was_busy = worker.poll(clock);
        let Disk { latency, blocked } = worker.disk();
        let polled =
            Polled { due: worker.next_due(), ..Polled::beside_disk(was_busy, latency, blocked) };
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
    fn supervise(&self) -> bool {
        let is_quiet = !self.is_recent.swap(false, Relaxed) && self.users.load(Relaxed) == 0;
        let is_idle =
            |worker: MutexGuard<'_, Option<Worker>>| worker.as_ref().is_none_or(Worker::is_idle);
        is_quiet && self.worker.try_lock_for(Duration::from_micros(100)).is_some_and(is_idle)
    }

    fn listing(&self) -> &Listing {
        &self.listing
    }
}
