//! Serving lists: from the page cache on any thread, and from the disk on the polling threads.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, RwLock};

use super::{
    disk::{DiskQueue, SlowList},
    ring::{List, Ring},
    sys,
};
use crate::{
    Result,
    file::{Disk, FileSet, FileSpace, Run, health, stores::Stores},
    poll::{Listing, Pollable, Polled, Pollers, SUPERVISOR_INTERVAL},
};

/// A kernel that may post is polled for with no sleep for this long after the last sign of work. A program
/// that replays a graph at least this often so never waits for a thread to wake.
const URGENT_TIME: Duration = Duration::from_millis(100);
/// One thread serves this many lists in less time than others take to wake.
const LISTS_PER_THREAD: u32 = 12;
/// The first worker asks for more threads no more often than this.
const ALERT_INTERVAL: Duration = Duration::from_micros(300);

/// What all workers of a server share.
pub struct Service {
    pub space: Arc<FileSpace>,
    pub writes: bool,
    pub timeout: Duration,
    pub rings: RwLock<Vec<Arc<Ring>>>,
    /// Lists that expect the disk, and whose entries no thread has looked at.
    pub deferred_lists: (Sender<List>, Receiver<List>),
    /// Lists that need the disk, on their way to a worker.
    pub slow_lists: (Sender<SlowList>, Receiver<SlowList>),
    /// How many lists have needed the disk.
    pub misses: AtomicU64,
    pub workers: OnceLock<Vec<Weak<Worker>>>,
}

impl Service {
    /// Takes a list to serve. Callers give another `turn` each time, so that no list starves.
    pub fn take(&self, turn: usize) -> Option<List> {
        if turn % 2 == 1
            && let Ok(list) = self.deferred_lists.1.try_recv()
        {
            return Some(list);
        }
        while let Some(list) = self.take_post(turn / 2) {
            if !list.expects_disk() {
                return Some(list);
            }
            // Asking Linux about each entry takes long, and the warps would hold the GPU meanwhile.
            list.wait_for_disk();
            // It cannot fail, since both ends of the channel are here.
            let _ = self.deferred_lists.0.send(list);
        }
        self.deferred_lists.1.try_recv().ok()
    }

    fn take_post(&self, turn: usize) -> Option<List> {
        let rings = self.rings.read();
        let (earlier, later) = rings.split_at(turn.checked_rem(rings.len())?);
        later.iter().chain(earlier).find_map(Ring::take)
    }

    /// Serves what the page cache can of `list`. Returns whether the rest was left for a worker.
    pub fn serve(&self, list: List) -> bool {
        let mut missed = vec![Vec::new(); self.space.members.len()];
        match self.copy(&list, &mut missed) {
            Ok(()) if missed.iter().any(|runs| !runs.is_empty()) => {
                self.misses.fetch_add(1, Relaxed);
                // It cannot fail, since both ends of the channel are here.
                let _ =
                    self.slow_lists.0.send(SlowList::new(&self.space, list, &missed, self.writes));
                return true;
            }
            result => list.end(result.map(|()| 0)),
        }
        false
    }

    fn copy(&self, list: &List, missed: &mut [Vec<Run>]) -> Result<()> {
        if list.is_abandoned() || self.writes && self.space.stuck_writes.load(SeqCst) > 0 {
            // A stuck write could land on this one.
            return Err(health::stuck().context(self.space.members[0].name()));
        }
        let mut runs = Vec::with_capacity(sys::NVM_LIST_ENTRIES as usize);
        list.read_entries(self.space.bytes, &mut runs)?;
        self.space.by_member(&runs, |member, runs| {
            let (files, missed) = (&self.space.members[member], &mut missed[member]);
            // SAFETY: the runs are in the list's data, which is ours.
            unsafe {
                if self.writes {
                    store_cached(files, runs, missed)
                } else {
                    files.copy_cached(runs, missed)
                }
            }
        })
    }

    /// Gives up on the lists of each ring that has stood still for the timeout.
    fn abandon_stalled_rings(&self) {
        for ring in self.rings.read().iter().filter(|ring| ring.is_in_use()) {
            if SUPERVISOR_INTERVAL.as_nanos() * u128::from(ring.count_stall())
                >= self.timeout.as_nanos()
            {
                let verb = if self.writes { "write to" } else { "read" };
                let what = format!("cannot {verb} {}", self.space.members[0].name());
                ring.abandon(&health::stuck().context(what));
            }
        }
    }
}

/// Stores the cached ones of `runs`, and adds the others to `missed`, in the order of their offsets.
///
/// # Safety
/// Each run's memory must be readable.
unsafe fn store_cached(
    files: &Arc<FileSet>,
    mut runs: &[Run],
    missed: &mut Vec<Run>,
) -> Result<()> {
    let mut stores = Stores::new(files);
    while !runs.is_empty() {
        // SAFETY: the caller's promise.
        runs = &runs[unsafe { stores.store(runs) }?..];
        missed.extend(runs.split_off_first());
    }
    missed.sort_unstable_by_key(|run| run.offset);
    stores.finish()
}

/// What only a server's first worker keeps track of.
struct Lookout {
    /// The sum of the rings' progress, and when that last changed.
    progress: u32,
    last_progress: Instant,
    last_alert: Instant,
}

impl Lookout {
    /// Whether a post is likely soon.
    fn is_urgent(&mut self, service: &Service) -> bool {
        let (rings, now) = (service.rings.read(), Instant::now());
        let progress = rings.iter().fold(0u32, |sum, ring| sum.wrapping_add(ring.progress()));
        if progress != self.progress {
            (self.progress, self.last_progress) = (progress, now);
        }
        now - self.last_progress < URGENT_TIME
            && rings.iter().any(|ring| ring.is_in_use() && !ring.waits_for_disk())
    }

    /// Has more threads help with the backlog of `ring`. Only the GPU knows how much a batch asks for.
    fn ask_for_help(&mut self, service: &Service, ring: &Ring) {
        if self.last_alert.elapsed() < ALERT_INTERVAL {
            return;
        }
        let backlog = ring.backlog(2 * LISTS_PER_THREAD) + service.deferred_lists.1.len() as u32;
        let threads = 2 * backlog / LISTS_PER_THREAD;
        if threads > 0 {
            let workers = service.workers.get().into_iter().flatten().filter_map(Weak::upgrade);
            Pollers::get().alert_for(&Vec::from_iter(workers.take(threads as usize)));
            self.last_alert = Instant::now();
        }
    }
}

struct Attachment {
    service: Arc<Service>,
    disk: Mutex<DiskQueue>,
}

/// One thread's share of a server.
pub struct Worker {
    /// Gone once the server has been closed.
    attachment: RwLock<Option<Attachment>>,
    is_closed: AtomicBool,
    lookout: Option<Mutex<Lookout>>,
    turn: AtomicUsize,
    listing: Listing,
}

impl Worker {
    /// One of `threads` workers, which may have `depth` system calls in flight.
    pub fn new(service: &Arc<Service>, is_first: bool, threads: usize, depth: usize) -> Self {
        let disk = Mutex::new(DiskQueue::new(service.space.clone(), depth));
        let now = Instant::now();
        let lookout = Lookout { progress: 0, last_progress: now, last_alert: now };
        Self {
            attachment: RwLock::new(Some(Attachment { service: service.clone(), disk })),
            is_closed: AtomicBool::new(false),
            lookout: is_first.then(|| Mutex::new(lookout)),
            turn: AtomicUsize::new(0),
            listing: Listing::new(threads),
        }
    }

    /// Lets go of the files. If the worker is stuck for `timeout`, its thread does that later.
    pub fn close(&self, timeout: Duration) {
        self.is_closed.store(true, Relaxed);
        let attachment = self.attachment.try_write_for(timeout).and_then(|mut it| it.take());
        drop(attachment);
    }

    fn poll_disk(Attachment { service, disk }: &Attachment) -> Polled {
        let Some(mut queue) = disk.try_lock() else { return Polled::default() };
        // A list that finds no room still needs a worker, which fails it if it is abandoned.
        let slow = service.slow_lists.1.try_recv().ok();
        let has_new_list = slow.is_some();
        if let Some(slow) = slow {
            queue.add(slow);
        }
        if queue.is_idle() {
            return Polled::default();
        }
        let was_busy = queue.poll() || has_new_list;
        let Disk { latency, blocked } = queue.disk();
        Polled::beside_disk(was_busy, latency, blocked)
    }
}

impl Pollable for Worker {
    fn poll(&self, _: &dyn Fn() -> u64) -> Polled {
        let Some(attachment) = self.attachment.try_read() else { return Polled::default() };
        let Some(attachment) = &*attachment else { return Polled::default() };
        let service = &attachment.service;
        let lookout = || self.lookout.as_ref().and_then(Mutex::try_lock);
        let mut polled = Polled::default();
        if let Some(list) = service.take(self.turn.fetch_add(1, Relaxed)) {
            if let Some(mut lookout) = lookout() {
                lookout.ask_for_help(service, &list.ring);
            }
            service.serve(list);
            (polled.was_busy, polled.wants_cpu) = (true, true);
        } else {
            polled.is_urgent = lookout().is_some_and(|mut lookout| lookout.is_urgent(service));
        }
        polled.and(Self::poll_disk(attachment))
    }

    fn supervise(&self) -> bool {
        let attachment = self.attachment.try_read().filter(|_| !self.is_closed.load(Relaxed));
        let Some(Attachment { service, disk }) = attachment.as_ref().and_then(|it| it.as_ref())
        else {
            return true;
        };
        if self.lookout.is_some() {
            service.abandon_stalled_rings();
        }
        !service.rings.read().iter().any(|ring| ring.is_in_use())
            && disk.try_lock().is_some_and(|queue| queue.is_idle())
    }

    fn listing(&self) -> &Listing {
        &self.listing
    }
}
