//! The rings of one GPU on one space of files, and the workers that serve them.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use super::{
    disk::MOST_CALLS,
    ring::{ListFailures, Ring},
    worker::{Service, Worker},
};
use crate::{
    Error, Result,
    file::{FileSpace, stay_loaded},
    nvme::dma::HostMemory,
    poll::Pollers,
    wait::Backoff,
};

/// How long a caller serves lists before it looks at its own batch again.
const HELP_TIME: Duration = Duration::from_micros(100);
/// How long closing waits for the workers to let go.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a [`ListServer`] does, and with how much.
#[derive(Clone, Copy)]
pub struct ListOptions {
    /// Whether its lists are writes.
    pub writes: bool,
    /// The most threads that serve it.
    pub threads: usize,
    /// The most system calls in flight, if there is a limit. Each thread may have one in any case.
    pub in_flight: Option<u32>,
    /// How long its lists may stand still.
    pub timeout: Duration,
}

/// Serves the lists of any number of rings.
pub struct ListServer {
    service: Arc<Service>,
    workers: Vec<Arc<Worker>>,
    failures: Arc<ListFailures>,
}

/// A ring that is served until this is dropped.
pub struct OpenRing {
    ring: Arc<Ring>,
    service: Weak<Service>,
}

impl ListServer {
    /// A server that leaves its lists' errors in `failures`.
    pub fn new(space: &Arc<FileSpace>, options: ListOptions, failures: &Arc<ListFailures>) -> Self {
        stay_loaded();
        let ListOptions { writes, threads, in_flight, timeout } = options;
        let service = Arc::new(Service {
            space: space.clone(),
            writes,
            timeout,
            rings: RwLock::default(),
            deferred_lists: crossbeam_channel::unbounded(),
            slow_lists: crossbeam_channel::unbounded(),
            misses: AtomicU64::new(0),
            workers: OnceLock::new(),
        });
        let depth =
            in_flight.map_or(MOST_CALLS, |all| (all as usize / threads).clamp(1, MOST_CALLS));
        let worker = |number| Arc::new(Worker::new(&service, number == 0, threads, depth));
        let workers: Vec<_> = (0..threads).map(worker).collect();
        service.workers.get_or_init(|| workers.iter().map(Arc::downgrade).collect());
        Self { service, workers, failures: failures.clone() }
    }

    /// The size of a ring of this many lists.
    pub fn ring_bytes(lists: u32) -> u64 {
        Ring::bytes_for(lists)
    }

    /// Serves a ring of `lists` in `memory`, which must be zeroed. If it `is_in_graph`, it is polled for as
    /// long as it is open.
    pub fn open_ring(&self, memory: Arc<HostMemory>, lists: u32, is_in_graph: bool) -> OpenRing {
        let Service { space, writes, rings, .. } = &*self.service;
        let stuck_writes = writes.then(|| space.stuck_writes.clone());
        let ring =
            Arc::new(Ring::new(memory, lists, is_in_graph, stuck_writes, self.failures.clone()));
        rings.write().push(ring.clone());
        OpenRing { ring, service: Arc::downgrade(&self.service) }
    }

    /// Has `ring` polled until one more batch has ended there. It must come before that batch's kernels.
    pub fn expect_batch(&self, ring: &OpenRing) -> Result<()> {
        ring.ring.start_batch();
        Pollers::get().list(&self.workers)
    }

    /// Wakes up to `threads` for a batch that is about to post.
    pub fn wake(&self, threads: usize) {
        Pollers::get().alert_for(&self.workers[..threads.clamp(1, self.workers.len())]);
    }

    /// Serves reads for a moment on the caller's thread, which would otherwise only wait for them. Returns
    /// whether there were any.
    pub fn help(&self) -> bool {
        let (start, mut served) = (Instant::now(), 0);
        // A store could wait for a frozen file system, which the caller must not.
        while !self.service.writes
            && start.elapsed() < HELP_TIME
            && let Some(list) = self.service.take(served)
        {
            if self.service.serve(list) {
                self.wake(1);
            }
            served += 1;
        }
        served > 0
    }

    /// How many lists have needed the disk so far.
    pub fn misses(&self) -> u64 {
        self.service.misses.load(Relaxed)
    }

    /// Whether a thread still has any list that was given up on.
    pub fn has_stuck_lists(&self) -> bool {
        self.service.rings.read().iter().any(|ring| ring.has_stuck_lists())
    }

    /// Ends the kernels' waits for all lists that are out, for this `reason`.
    pub fn abandon(&self, reason: &Error) {
        self.service.rings.read().iter().for_each(|ring| ring.abandon(reason));
        self.wake(self.workers.len());
    }
}

impl Drop for ListServer {
    /// A worker owns all that it touches, so a stuck one can be left behind. The others let go here, so
    /// that the files are free when this returns.
    fn drop(&mut self) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        for worker in &self.workers {
            worker.close(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

impl OpenRing {
    /// Whether a thread still has a list that was given up on. A batch that needs that list fails.
    pub fn has_stuck_lists(&self) -> bool {
        self.ring.has_stuck_lists()
    }
}

impl Drop for OpenRing {
    fn drop(&mut self) {
        if let Some(service) = self.service.upgrade() {
            service.rings.write().retain(|ring| !Arc::ptr_eq(ring, &self.ring));
        }
        // A worker that has only just replied must not be the one to free the memory, which may take CUDA.
        Backoff::SLEEP.until(CLOSE_TIMEOUT, || Arc::strong_count(&self.ring) == 1);
    }
}
