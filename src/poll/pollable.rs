//! What the polling threads need of a worker.

use std::{sync::atomic::AtomicUsize, time::Duration};

/// A disk whose reads take this long is the limit. More threads would only contend for its queue.
const SATURATED: Duration = Duration::from_millis(1);
/// The position of a worker that is not polled.
pub(super) const UNLISTED: usize = usize::MAX;

/// Work that one thread at a time is enough for.
pub trait Pollable: Send + Sync {
    /// Does what can be done now. `clock` gives the time in nanoseconds.
    fn poll(&self, clock: &dyn Fn() -> u64) -> Polled;

    /// Is called at every [`SUPERVISOR_INTERVAL`](super::SUPERVISOR_INTERVAL), and must not call the
    /// pollers. Returns whether the worker needs no polls until it is listed again.
    fn supervise(&self) -> bool;

    /// The pollers' record of the worker.
    fn listing(&self) -> &Listing;
}

/// A worker's entry in the pollers' list.
pub struct Listing {
    /// The most threads that the worker's drive wants.
    pub(super) threads: usize,
    /// The worker's place in the list, or `UNLISTED`. It changes under the pollers' lock.
    pub(super) position: AtomicUsize,
}

impl Listing {
    /// The entry of a worker whose drive wants at most `threads`.
    pub fn new(threads: usize) -> Self {
        Self { threads, position: AtomicUsize::new(UNLISTED) }
    }
}

/// What a poll found.
#[derive(Default)]
pub struct Polled {
    /// Whether there was work.
    pub was_busy: bool,
    /// Whether that was work that more threads would speed up.
    pub wants_cpu: bool,
    /// Whether work is expected that must not wait for a thread to wake.
    pub is_urgent: bool,
    /// When the next delayed command is due.
    pub due: Option<u64>,
    /// While a saturated disk has the worker's requests, how long a recent one took.
    pub disk_latency: Option<Duration>,
    /// The time that the worker waited for room in a disk's queue.
    pub blocked: Duration,
}

impl Polled {
    /// The result of a worker whose disk has a backlog with this `latency`, or none.
    pub fn beside_disk(was_busy: bool, latency: Option<Duration>, blocked: Duration) -> Self {
        let disk_latency = latency.filter(|&latency| latency >= SATURATED);
        let wants_cpu = was_busy && disk_latency.is_none();
        Self { was_busy, wants_cpu, disk_latency, blocked, ..Self::default() }
    }

    /// What two polls found together.
    pub fn and(self, other: Self) -> Self {
        Self {
            was_busy: self.was_busy || other.was_busy,
            wants_cpu: self.wants_cpu || other.wants_cpu,
            is_urgent: self.is_urgent || other.is_urgent,
            blocked: self.blocked + other.blocked,
            due: self.due.into_iter().chain(other.due).min(),
            disk_latency: self.disk_latency.into_iter().chain(other.disk_latency).min(),
        }
    }
}
