//! The backend that serves queues on CPU threads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Backend, BusMap, Condition, EmuConfig, Faults, MemoryStore, QueueSpec, Shape, Store, Timing,
    ring::Rings,
    store::{Waker, block_file_size_signal},
    worker::{Shared, Worker},
};
use crate::{
    Error, ErrorKind, Result,
    dma::{HostMemory, Peer},
    error,
    wait::Backoff,
};

/// A GPU's doorbell is a store to memory, and wakes nobody. So an idle thread keeps polling,
/// ever less often.
const IDLE: Backoff =
    Backoff { spin: Duration::from_micros(500), divisor: 8, longest: Duration::from_millis(10) };
/// How long deleting a queue waits for file I/O that has started.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a reset waits for a worker's lock before it goes on to the next queue, and returns later.
const TRY_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
/// How long a shutdown waits for its sync.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);
/// How long closing waits for the threads to let go of the store.
const JOIN_TIMEOUT: Duration = Duration::from_secs(1);

struct Slot {
    worker: Mutex<Worker>,
    waker: Arc<Waker>,
    /// I/O is expected, so the thread should poll again.
    alerted: AtomicBool,
    quit: AtomicBool,
    /// Mappings that the worker could not be given, because it was stuck in a page fault or a call.
    /// Until it takes them it keeps its old ones, and so their memory.
    missed_map: Mutex<Option<Arc<BusMap>>>,
    /// Whether there are any. It spares each poll a lock.
    has_missed: AtomicBool,
}

impl Slot {
    fn catch_up(&self, worker: &mut Worker) {
        if self.has_missed.load(Relaxed) {
            let mut missed = self.missed_map.lock();
            self.has_missed.store(false, Relaxed);
            missed.take().into_iter().for_each(|map| worker.map = map);
        }
    }

    /// The worker, with the newest mappings, unless it is stuck.
    fn lock_within(&self, time: Duration) -> Option<MutexGuard<'_, Worker>> {
        let mut worker = self.worker.try_lock_for(time)?;
        self.catch_up(&mut worker);
        Some(worker)
    }

    fn run(&self, epoch: Instant, sleepers: &AtomicU32) {
        // SAFETY: it only sets a property of this thread. The default slack adds 50 us to each sleep.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000) };
        block_file_size_signal();
        let clock = || epoch.elapsed().as_nanos() as u64;
        let mut idle_since = None;
        while !self.quit.load(Relaxed) {
            let mut worker = self.worker.lock();
            self.catch_up(&mut worker);
            let busy = worker.poll(&clock);
            let (has_queues, due) = (worker.has_queues(), worker.next_due());
            drop(worker);
            if busy || self.alerted.swap(false, Relaxed) {
                idle_since = None;
                continue;
            }
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            let until_due = due.map(|due| Duration::from_nanos(due.saturating_sub(clock())));
            let sleep =
                IDLE.sleep_after(idle).filter(|_| until_due.is_none_or(|time| time >= IDLE.spin));
            if !has_queues {
                thread::park();
            } else if let Some(sleep) = sleep {
                // A doorbell that just misses this count waits for the sleep, as a GPU's does.
                sleepers.fetch_add(1, Relaxed);
                thread::park_timeout(until_due.map_or(sleep, |time| sleep.min(time / 2)));
                sleepers.fetch_sub(1, Relaxed);
            } else {
                thread::yield_now();
            }
        }
    }

    fn alert(&self) {
        self.alerted.store(true, Relaxed);
        self.waker.wake();
    }
}

/// CPU threads over a store. A thread starts when it gets its first queue.
pub struct Workers {
    shared: Arc<Shared>,
    store: Arc<dyn Store>,
    doorbells: Arc<HostMemory>,
    slots: Vec<Arc<Slot>>,
    sleepers: Arc<AtomicU32>,
    /// The start of the threads' clock. Without it there are no threads, and a [`Stepper`] serves.
    epoch: Option<Instant>,
}

/// Serves a controller in its caller's thread and on its caller's clock, so a run can be replayed.
pub struct Stepper(Arc<Slot>);

impl Stepper {
    /// Does what is due at `now`, in nanoseconds.
    pub fn step(&self, now: u64) {
        self.0.worker.lock().poll(&|| now);
    }
}

impl Workers {
    /// Up to `threads` threads over `store`.
    pub fn new(shape: Shape, store: Arc<dyn Store>, threads: usize) -> Result<Self> {
        Self::build(Shared::new(shape, Timing::default(), Faults::default()), store, threads)
    }

    /// The same, over memory.
    pub fn emulate(config: EmuConfig, threads: usize) -> Result<Self> {
        let store = MemoryStore::new(config.shape.block_shift, config.origin);
        Self::build(Shared::new(config.shape, config.timing, config.faults), store, threads)
    }

    /// The same, with no threads.
    pub fn stepped(config: EmuConfig) -> Result<(Self, Stepper)> {
        let mut workers = Self::emulate(config, 1)?;
        workers.epoch = None;
        let stepper = Stepper(workers.slots[0].clone());
        Ok((workers, stepper))
    }

    fn build(shared: Shared, store: Arc<dyn Store>, threads: usize) -> Result<Self> {
        super::file::stay_loaded();
        let doorbells = shared.shape.allocate_doorbells()?;
        let shared = Arc::new(shared);
        let slots = (0..threads.max(1) as u64).map(|number| {
            let waker = Arc::new(Waker::default());
            let worker = Worker::new(shared.clone(), store.clone().session(waker.clone()), number);
            let (alerted, quit, missed_map, has_missed) = Default::default();
            Arc::new(Slot {
                worker: Mutex::new(worker),
                waker,
                alerted,
                quit,
                missed_map,
                has_missed,
            })
        });
        Ok(Self {
            slots: slots.collect(),
            sleepers: Arc::default(),
            shared,
            store,
            doorbells,
            epoch: Some(Instant::now()),
        })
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
        for slot in &self.slots {
            // A worker that has been waited for in vain is not waited for again.
            let time = if slot.has_missed.load(Relaxed) { Duration::ZERO } else { DRAIN_TIMEOUT };
            if let Some(mut worker) = slot.lock_within(time) {
                worker.map = map.clone();
            } else {
                let mut missed = slot.missed_map.lock();
                *missed = Some(map.clone());
                slot.has_missed.store(true, Relaxed);
            }
        }
    }

    fn attach(&self, queue: QueueSpec) -> Result<()> {
        let slot = self.slot(queue.id);
        if let Some(epoch) = self.epoch.filter(|_| slot.waker.0.get().is_none()) {
            let (own, sleepers) = (slot.clone(), self.sleepers.clone());
            let thread = thread::Builder::new()
                .name("nvm-controller".into())
                .spawn(move || own.run(epoch, &sleepers))
                .map_err(|cause| Error::os("cannot start a controller thread", cause))?;
            slot.waker.0.get_or_init(|| thread.thread().clone());
        }
        let rings = Rings::new(queue, self.doorbells.clone(), self.shared.shape.doorbell_stride);
        let worker = slot.lock_within(DRAIN_TIMEOUT);
        worker.ok_or_else(|| error!(Timeout, "a controller thread is stuck"))?.attach(rings);
        slot.alert();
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
            slot.alert();
        }
        stopped
    }

    fn rung(&self, id: u16) {
        self.slot(id).waker.wake();
    }

    fn sleepers(&self) -> Arc<AtomicU32> {
        self.sleepers.clone()
    }

    fn condition(&self) -> Condition {
        self.shared.condition()
    }

    fn reset(&self) {
        self.shared.reset();
    }

    fn shut_down(&self) -> bool {
        !self.shared.shape.writable || self.store.sync(SHUTDOWN_TIMEOUT)
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        self.store.cause(kind)
    }

    fn begin_io(&self) -> Result<()> {
        self.slots.iter().for_each(|slot| slot.alert());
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
    /// The threads own all that they touch, so a stuck one can be left behind. The others are waited
    /// for, so that the file is free when this returns.
    fn drop(&mut self) {
        for slot in &self.slots {
            slot.quit.store(true, Relaxed);
            slot.waker.wake();
        }
        let is_running =
            |slot: &Arc<Slot>| slot.waker.0.get().is_some() && Arc::strong_count(slot) > 1;
        Backoff::SLEEP.until(JOIN_TIMEOUT, || !self.slots.iter().any(is_running));
    }
}
