//! The backend that serves queues on CPU threads.

use std::{
    slice,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    Backend, BusMap, Condition, EmuConfig, Faults, MemoryStore, QueueSpec, Shape, Store, Timing,
    ring::Rings,
    slot::Slot,
    worker::{Shared, Worker},
};
use crate::{
    Error, ErrorKind, Result, error,
    nvme::dma::{HostMemory, Peer},
    poll::{Pollable, Pollers},
    wait::Backoff,
};

/// How long deleting a queue waits for file I/O that has started.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a reset waits for a worker's lock before it goes on to the next queue, and returns later.
const TRY_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
/// How long a shutdown waits for its sync.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);
/// How long closing waits for the workers to let go of the store.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Workers over a store, each for some of its queues.
pub struct Workers {
    shared: Arc<Shared>,
    store: Arc<dyn Store>,
    doorbells: Arc<HostMemory>,
    slots: Vec<Arc<Slot>>,
    /// The threads that poll them. Without them, a [`Stepper`] serves.
    pollers: Option<&'static Pollers>,
}

/// How many workers a controller has, and how many threads its drive wants. A stripe's members share
/// those.
#[derive(Clone, Copy)]
pub struct Threads {
    /// The controller's own.
    pub workers: usize,
    /// The drive's.
    pub all: usize,
}

impl From<usize> for Threads {
    fn from(threads: usize) -> Self {
        Self { workers: threads, all: threads }
    }
}

/// Serves a controller in its caller's thread and on its caller's clock, so a run can be replayed.
pub struct Stepper(Arc<Slot>);

impl Stepper {
    /// Does what is due at `now`, in nanoseconds.
    pub fn step(&self, now: u64) {
        self.0.poll(&|| now);
    }
}

impl Workers {
    /// Up to `threads` threads over `store`.
    pub fn new(shape: Shape, store: Arc<dyn Store>, threads: impl Into<Threads>) -> Result<Self> {
        Self::build(Shared::new(shape, Timing::default(), Faults::default()), store, threads.into())
    }

    /// The same, over memory.
    pub fn emulate(config: EmuConfig, threads: impl Into<Threads>) -> Result<Self> {
        let store = MemoryStore::new(config.shape.block_shift, config.origin);
        Self::build(Shared::new(config.shape, config.timing, config.faults), store, threads.into())
    }

    /// The same, with no threads.
    pub fn stepped(config: EmuConfig) -> Result<(Self, Stepper)> {
        let mut workers = Self::emulate(config, 1)?;
        workers.pollers = None;
        let stepper = Stepper(workers.slots[0].clone());
        Ok((workers, stepper))
    }

    fn build(shared: Shared, store: Arc<dyn Store>, threads: Threads) -> Result<Self> {
        crate::file::stay_loaded();
        let doorbells = shared.shape.allocate_doorbells()?;
        let (shared, users) = (Arc::new(shared), Arc::<AtomicU32>::default());
        let slots = (0..threads.workers.max(1) as u64).map(|number| {
            let worker = Worker::new(shared.clone(), store.clone().session(), number);
            Arc::new(Slot::new(worker, users.clone(), threads.all))
        });
        Ok(Self { slots: slots.collect(), shared, store, doorbells, pollers: Some(Pollers::get()) })
    }

    fn alert(&self, slots: &[Arc<Slot>]) -> Result<()> {
        let Some(pollers) = self.pollers else { return Ok(()) };
        let used = slots.iter().filter(|slot| slot.is_used.load(Relaxed));
        pollers.list(used.inspect(|slot| slot.is_recent.store(true, Relaxed)))?;
        pollers.alert();
        Ok(())
    }

    fn slot(&self, id: u16) -> &Arc<Slot> {
        &self.slots[usize::from(id) % self.slots.len()]
    }
}

impl Backend for Workers {
    fn doorbells(&self) -> &Arc<HostMemory> {
        &self.doorbells
    }

    fn reaches(&self, peer: &Peer) -> bool {
        peer.is_cpu_visible()
    }

    fn remap(&self, map: &Arc<BusMap>) {
        self.slots.iter().for_each(|slot| slot.remap(map, DRAIN_TIMEOUT));
    }

    fn attach(&self, queue: QueueSpec) -> Result<()> {
        let slot = self.slot(queue.id);
        slot.is_used.store(true, Relaxed);
        self.alert(slice::from_ref(slot))?;
        let rings = Rings::new(queue, self.doorbells.clone(), self.shared.shape.doorbell_stride);
        let worker = slot.lock_within(DRAIN_TIMEOUT);
        worker.ok_or_else(|| error!(Timeout, "a controller thread is stuck"))?.attach(rings);
        Ok(())
    }

    fn detach(&self, id: u16) -> bool {
        Backoff::SLEEP.until(DRAIN_TIMEOUT, || self.try_detach(id))
    }

    fn try_detach(&self, id: u16) -> bool {
        let slot = self.slot(id);
        let stopped =
            slot.lock_within(TRY_LOCK_TIMEOUT).is_some_and(|mut worker| worker.detach(id));
        if !stopped {
            self.rung(id);
        }
        stopped
    }

    fn rung(&self, id: u16) {
        // Without a thread, the command times out.
        let _ = self.alert(slice::from_ref(self.slot(id)));
    }

    fn sleepers(&self) -> Arc<AtomicU32> {
        self.pollers.map(|pollers| pollers.sleepers.clone()).unwrap_or_default()
    }

    fn condition(&self) -> Condition {
        self.shared.condition()
    }

    fn reset(&self) {
        self.shared.reset();
    }

    fn shut_down(&self) -> bool {
        !self.shared.shape.writable || self.store.clone().sync(SHUTDOWN_TIMEOUT)
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        self.store.cause(kind)
    }

    fn begin_io(&self) -> Result<()> {
        self.slots[0].users.fetch_add(1, Relaxed);
        self.alert(&self.slots).inspect_err(|_| drop(self.end_io()))
    }

    fn end_io(&self) -> Result<()> {
        self.slots[0].users.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn engine(&self) -> String {
        self.store.engine()
    }

    fn useful_queues(&self) -> u32 {
        4 * self.slots.len() as u32
    }
}

impl Drop for Workers {
    /// A worker owns all that it touches, so a stuck one can be left behind. The others are dropped
    /// here, so that the file is free when this returns.
    fn drop(&mut self) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        for slot in &self.slots {
            slot.close(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
