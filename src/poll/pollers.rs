//! The one set of threads that polls all workers of a process.
//!
//! The workers whose drives are in use are listed, and the active threads share them out in turn. One
//! thread is active at first. Their number doubles while they are busy, and falls when fewer would have time
//! for the work. A supervisor takes dormant workers off the list, and replaces a thread that is stuck in one
//! file system, so that it holds up no other. Threads never end, since that would cancel their io_uring
//! requests; with nothing listed, all are parked.

use std::{
    process,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Pollable, Polled, pollable::UNLISTED, yielder::Yielder};
use crate::{Error, Result, system::block_file_size_signal, wait::Backoff};

/// How an idle thread polls: ever less often.
const IDLE: Backoff =
    Backoff { spin: Duration::from_micros(500), divisor: 8, longest: Duration::from_millis(10) };
/// How one whose commands wait for a saturated disk polls, by their latency. Such a disk completes
/// some all the time, and is no slower if they are collected in batches.
const DISK: Backoff =
    Backoff { spin: Duration::ZERO, divisor: 32, longest: Duration::from_micros(250) };
/// A thread that is this busy for this long doubles the threads. Once their number has fallen, and
/// until the next alert, it takes `SHRINK`'s time: a disk's completions come in bursts.
const GROW: (f64, Duration) = (0.85, Duration::from_micros(100));
/// The number falls to as many as would have been this busy over this long.
const SHRINK: (f64, Duration) = (0.6, Duration::from_millis(10));
/// How often each listed worker is supervised.
pub const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(50);
/// Stuck ones included.
const MOST_THREADS: usize = 128;

#[derive(Default)]
struct Poller {
    thread: OnceLock<Thread>,
    /// Counts up before and after each round of polls, so it is odd during one.
    steps: AtomicU64,
    /// What the supervisor last saw of that.
    seen: AtomicU64,
}

#[derive(Default)]
struct Roster {
    listed: Vec<Arc<dyn Pollable>>,
    active: Vec<Arc<Poller>>,
    spare: Vec<Arc<Poller>>,
    threads: usize,
    supervisor: Option<Thread>,
}

/// The polling threads of this process.
pub struct Pollers {
    state: Mutex<Roster>,
    /// Counts the changes of the list and of the active threads.
    plans: AtomicU64,
    /// Counts the announcements of I/O, after which threads poll at full speed again.
    alerts: AtomicU64,
    /// Whether the number of threads has fallen since the last alert.
    has_shrunk: AtomicBool,
    /// The active threads that are asleep, which `wake` would wake.
    pub sleepers: Arc<AtomicU32>,
    epoch: Instant,
    process: u32,
    /// A forked child has none of our threads, and so starts its own.
    child: OnceLock<Box<Pollers>>,
}

/// How busy a thread has been since some moment.
struct Load(Instant, Duration);

impl Load {
    /// The busy share of the time, once `window` has passed. The next window then starts.
    fn add(&mut self, busy: Duration, now: Instant, window: Duration) -> Option<f64> {
        self.1 += busy;
        let Self(start, busy) = *self;
        (now - start >= window).then(|| {
            *self = Self(now, Duration::ZERO);
            busy.div_duration_f64(now - start)
        })
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    Ok(thread
        .map_err(|cause| Error::os("cannot start a controller thread", cause))?
        .thread()
        .clone())
}

impl Pollers {
    /// Those of this process.
    pub fn get() -> &'static Self {
        static FIRST: OnceLock<Box<Pollers>> = OnceLock::new();
        let new = || {
            let (state, plans, alerts, has_shrunk, sleepers, child) = Default::default();
            let (epoch, process) = (Instant::now(), process::id());
            Box::new(Self { state, plans, alerts, has_shrunk, sleepers, epoch, process, child })
        };
        let mut pool = FIRST.get_or_init(new);
        while pool.process != process::id() {
            pool = pool.child.get_or_init(new);
        }
        pool
    }

    /// Has `slots` polled from now on, until they are dormant. It wakes no thread that is active already.
    pub fn list<'a, T: Pollable + 'static>(
        &'static self,
        slots: impl IntoIterator<Item = &'a Arc<T>>,
    ) -> Result<()> {
        let state = &mut *self.state.lock();
        for slot in slots {
            if slot.listing().position.load(Relaxed) == UNLISTED {
                slot.listing().position.store(state.listed.len(), Relaxed);
                state.listed.push(slot.clone());
                self.plans.fetch_add(1, Relaxed);
            }
        }
        if state.active.is_empty() {
            let supervisor = state.supervisor.take();
            let start = || spawn("nvm-supervisor", || self.supervise());
            state.supervisor.insert(supervisor.map_or_else(start, Ok)?).unpark();
            if let Some(thread) = self.activate(state)? {
                thread.unpark();
            }
        }
        Ok(())
    }

    /// Has every active thread poll at full speed, since work is about to come.
    pub fn alert(&self) {
        self.alerts.fetch_add(1, Relaxed);
        self.has_shrunk.store(false, Relaxed);
        self.wake();
    }

    /// Gives each of the listed `slots` a thread at once, for work that would be over before their number
    /// had doubled often enough. With fewer threads to be had, the work is only slower.
    pub fn alert_for<T: Pollable>(&'static self, slots: &[Arc<T>]) {
        let mut state = self.state.lock();
        let mut threads = Vec::new();
        for _ in state.active.len()..slots.len().min(state.listed.len()) {
            threads.extend(self.activate(&mut state).ok().flatten());
        }
        for slot in slots {
            let position = slot.listing().position.load(Relaxed);
            if position != UNLISTED && !state.active.is_empty() {
                threads.extend(state.active[position % state.active.len()].thread.get().cloned());
            }
        }
        self.alerts.fetch_add(1, Relaxed);
        // A thread that wakes needs the lock.
        drop(state);
        threads.iter().for_each(Thread::unpark);
    }

    /// Ends the active threads' sleep, since a listed worker has something to do.
    pub fn wake(&self) {
        let state = self.state.lock();
        state.active.iter().filter_map(|poller| poller.thread.get()).for_each(Thread::unpark);
    }

    /// Makes one more thread active, and returns it for the caller to unpark.
    fn activate(&'static self, state: &mut Roster) -> Result<Option<Thread>> {
        let poller = match state.spare.pop() {
            Some(poller) => poller,
            None if state.threads == MOST_THREADS => return Ok(None),
            None => {
                let poller = Arc::<Poller>::default();
                let own = poller.clone();
                let thread = spawn("nvm-controller", move || self.serve(&own))?;
                state.threads += 1;
                poller.thread.get_or_init(|| thread);
                poller
            }
        };
        let thread = poller.thread.get().cloned();
        state.active.push(poller);
        self.plans.fetch_add(1, Relaxed);
        Ok(thread)
    }

    /// Makes `size` threads active, unless the plan has changed.
    fn resize(&'static self, plan: u64, size: usize) {
        let state = &mut *self.state.lock();
        if self.plans.load(Relaxed) != plan {
            return;
        }
        if size < state.active.len() {
            state.active.truncate(size);
            self.has_shrunk.store(true, Relaxed);
            self.plans.fetch_add(1, Relaxed);
        }
        // With fewer threads it is only slower.
        for _ in state.active.len()..size {
            if let Ok(Some(thread)) = self.activate(state) {
                thread.unpark();
            }
        }
    }

    fn serve(&'static self, own: &Arc<Poller>) {
        // SAFETY: it only sets a property of this thread. The default slack adds 50 us to each sleep.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000) };
        block_file_size_signal();
        let mut yielder = Yielder::default();
        let (mut idle_since, is_own) =
            (Instant::now(), |poller: &Arc<Poller>| Arc::ptr_eq(poller, own));
        loop {
            let mut state = self.state.lock();
            let Some(rank) = state.active.iter().position(is_own) else {
                if !state.spare.iter().any(is_own) {
                    state.spare.push(own.clone());
                }
                drop(state);
                thread::park();
                idle_since = Instant::now();
                continue;
            };
            let (plan, size) = (self.plans.load(Relaxed), state.active.len());
            let wanted = state.listed.iter().map(|slot| slot.listing().threads).max().unwrap_or(1);
            let most = wanted.min(state.listed.len()).max(1);
            let slots: Vec<_> = state.listed.iter().skip(rank).step_by(size).cloned().collect();
            drop(state);
            let (mut short, mut long) =
                (Load(Instant::now(), Duration::ZERO), Load(Instant::now(), Duration::ZERO));
            let mut alerts = self.alerts.load(Relaxed);
            while self.plans.load(Relaxed) == plan {
                let (busy, now, polled) = self.poll(own, &slots);
                let is_alerted =
                    std::mem::replace(&mut alerts, self.alerts.load(Relaxed)) != alerts;
                let window = if self.has_shrunk.load(Relaxed) { SHRINK.1 } else { GROW.1 };
                if is_alerted && now - idle_since > IDLE.spin {
                    // The time without work says nothing about the work that comes now.
                    (short, long) = (Load(now, Duration::ZERO), Load(now, Duration::ZERO));
                }
                if size < most && short.add(busy, now, window).is_some_and(|load| load > GROW.0) {
                    self.resize(plan, most.min(2 * size));
                }
                // The first thread has the most workers, so the others are no busier.
                if rank == 0
                    && let Some(load) = long.add(busy, now, SHRINK.1)
                    && let needed = ((load * size as f64 / SHRINK.0).ceil() as usize).clamp(1, most)
                    && needed < size
                {
                    self.resize(plan, needed.max(size / 2));
                }
                if polled.was_busy || is_alerted {
                    idle_since = now;
                } else {
                    self.pause(now, now - idle_since, polled, &mut yielder);
                }
            }
        }
    }

    fn clock(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// Polls each of `slots` once. Returns the time that it took if any wants more CPU, the time now, and
    /// what it found.
    fn poll(&self, own: &Poller, slots: &[Arc<dyn Pollable>]) -> (Duration, Instant, Polled) {
        let start = Instant::now();
        own.steps.fetch_add(1, Relaxed);
        let polls = slots.iter().map(|slot| slot.poll(&|| self.clock()));
        let polled = polls.fold(Polled::default(), Polled::and);
        own.steps.fetch_add(1, Relaxed);
        let now = if polled.was_busy { Instant::now() } else { start };
        let busy = if polled.wants_cpu { now - start } else { Duration::ZERO };
        (busy.saturating_sub(polled.blocked), now, polled)
    }

    fn pause(&self, now: Instant, idle: Duration, polled: Polled, yielder: &mut Yielder) {
        let until_due =
            polled.due.map(|due| Duration::from_nanos(due.saturating_sub(self.clock())));
        let for_disk = polled.disk_latency.and_then(|latency| DISK.sleep_after(latency));
        let sleep = IDLE.sleep_after(idle).or(for_disk).filter(|_| !polled.is_urgent);
        let sleep = sleep.or(yielder.sleep_instead(now));
        let sleep = sleep.filter(|_| until_due.is_none_or(|time| time >= IDLE.spin));
        let Some(sleep) = sleep else { return yielder.yield_now(now) };
        // A doorbell that just misses this count waits for the sleep, as a GPU's does.
        self.sleepers.fetch_add(1, Relaxed);
        thread::park_timeout(until_due.map_or(sleep, |time| sleep.min(time / 2)));
        self.sleepers.fetch_sub(1, Relaxed);
    }

    fn supervise(&'static self) {
        loop {
            thread::sleep(SUPERVISOR_INTERVAL);
            let mut state = self.state.lock();
            let before = (state.listed.len(), state.active.len());
            for dormant in state.listed.extract_if(.., |slot| slot.supervise()) {
                dormant.listing().position.store(UNLISTED, Relaxed);
            }
            for (position, slot) in state.listed.iter().enumerate() {
                slot.listing().position.store(position, Relaxed);
            }
            let is_wanted = !state.listed.is_empty();
            state.active.retain(|poller| {
                let steps = poller.steps.load(Relaxed);
                let is_stuck = poller.seen.swap(steps, Relaxed) == steps && steps % 2 == 1;
                is_wanted && !is_stuck
            });
            if before != (state.listed.len(), state.active.len()) {
                self.plans.fetch_add(1, Relaxed);
            }
            if is_wanted && state.active.is_empty() {
                // If that fails, the next round tries again.
                if let Ok(Some(thread)) = self.activate(&mut state) {
                    thread.unpark();
                }
            }
            drop(state);
            if !is_wanted {
                thread::park();
            }
        }
    }
}
