//! The one pool of threads that serves all software controllers of a process.
//!
//! A GPU's doorbell is a store to memory, and wakes nobody, so workers are polled. The pool lists
//! those whose drives are in use, and its crew shares them out by turn. The crew starts as one thread,
//! doubles while its threads are busy, and shrinks when fewer would have time for the work. A
//! supervisor takes dormant workers off the list, and replaces a thread that is stuck in one file
//! system, so that it holds up no other. Threads never end, since that would cancel their io_uring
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

use super::slot::{Polled, Slot};
use crate::{Error, Result, file::block_file_size_signal, wait::Backoff};

/// How an idle thread of the crew polls: ever less often.
const IDLE: Backoff =
    Backoff { spin: Duration::from_micros(500), divisor: 8, longest: Duration::from_millis(10) };
/// How one whose commands wait for a saturated disk polls, by their latency. Such a disk completes
/// some all the time, and is no slower if they are collected in batches.
const DISK: Backoff =
    Backoff { spin: Duration::ZERO, divisor: 32, longest: Duration::from_micros(250) };
/// A thread that is this busy for this long doubles the crew. Once the crew has shrunk, and until the
/// next alert, it takes `SHRINK`'s time: a disk's completions come in bursts.
const GROW: (f64, Duration) = (0.85, Duration::from_micros(100));
/// The crew shrinks to as many as would have been this busy over this long.
const SHRINK: (f64, Duration) = (0.6, Duration::from_millis(10));
const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(50);
/// Stuck ones included.
const MOST_THREADS: usize = 128;

struct Member {
    thread: OnceLock<Thread>,
    /// Counts up before and after each round of polls, so it is odd during one.
    steps: AtomicU64,
    /// What the supervisor last saw of that.
    seen: AtomicU64,
}

#[derive(Default)]
struct State {
    listed: Vec<Arc<Slot>>,
    crew: Vec<Arc<Member>>,
    spare: Vec<Arc<Member>>,
    threads: usize,
    supervisor: Option<Thread>,
}

pub struct Pool {
    state: Mutex<State>,
    /// Counts the changes of the list and the crew.
    plans: AtomicU64,
    /// Counts the announcements of I/O, after which threads poll at full speed again.
    alerts: AtomicU64,
    /// Whether the crew has shrunk since the last alert.
    has_shrunk: AtomicBool,
    /// The threads of the crew that are asleep, which `wake` would wake.
    pub sleepers: Arc<AtomicU32>,
    epoch: Instant,
    process: u32,
    /// A forked child has none of our threads, and so makes a pool of its own.
    child: OnceLock<Box<Pool>>,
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

impl Pool {
    pub fn get() -> &'static Self {
        static FIRST: OnceLock<Box<Pool>> = OnceLock::new();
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

    /// Has `slots` polled from now on, and at full speed.
    pub fn alert(&'static self, slots: &[Arc<Slot>]) -> Result<()> {
        let state = &mut *self.state.lock();
        for slot in slots.iter().filter(|slot| slot.is_used.load(Relaxed)) {
            slot.is_recent.store(true, Relaxed);
            if !slot.is_listed.swap(true, Relaxed) {
                state.listed.push(slot.clone());
                self.plans.fetch_add(1, Relaxed);
            }
        }
        if state.crew.is_empty() {
            let supervisor = state.supervisor.take();
            let start = || spawn("nvm-supervisor", || self.supervise());
            state.supervisor.insert(supervisor.map_or_else(start, Ok)?).unpark();
            self.hire(state)?;
        }
        self.alerts.fetch_add(1, Relaxed);
        self.has_shrunk.store(false, Relaxed);
        state.crew.iter().filter_map(|member| member.thread.get()).for_each(Thread::unpark);
        Ok(())
    }

    /// Ends the crew's sleep, since a listed worker has something to do.
    pub fn wake(&self) {
        let state = self.state.lock();
        state.crew.iter().filter_map(|member| member.thread.get()).for_each(Thread::unpark);
    }

    /// Adds one thread to the crew.
    fn hire(&'static self, state: &mut State) -> Result<()> {
        let member = match state.spare.pop() {
            Some(member) => member,
            None if state.threads == MOST_THREADS => return Ok(()),
            None => {
                let (thread, steps, seen) = Default::default();
                let member = Arc::new(Member { thread, steps, seen });
                let own = member.clone();
                let thread = spawn("nvm-controller", move || self.serve(&own))?;
                state.threads += 1;
                member.thread.get_or_init(|| thread);
                member
            }
        };
        member.thread.get().inspect(|thread| thread.unpark());
        state.crew.push(member);
        self.plans.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Makes the crew `size` threads, or as many as the drives want, unless the plan has changed.
    fn resize(&'static self, plan: u64, size: usize) {
        let state = &mut *self.state.lock();
        if self.plans.load(Relaxed) != plan {
            return;
        }
        if size < state.crew.len() {
            state.crew.truncate(size);
            self.has_shrunk.store(true, Relaxed);
            self.plans.fetch_add(1, Relaxed);
        }
        // With fewer threads it is only slower.
        (state.crew.len()..size).for_each(|_| drop(self.hire(state)));
    }

    fn serve(&'static self, own: &Arc<Member>) {
        // SAFETY: it only sets a property of this thread. The default slack adds 50 us to each sleep.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000) };
        block_file_size_signal();
        let (mut idle_since, is_own) =
            (Instant::now(), |member: &Arc<Member>| Arc::ptr_eq(member, own));
        loop {
            let mut state = self.state.lock();
            let Some(rank) = state.crew.iter().position(is_own) else {
                if !state.spare.iter().any(is_own) {
                    state.spare.push(own.clone());
                }
                drop(state);
                thread::park();
                idle_since = Instant::now();
                continue;
            };
            let (plan, size) = (self.plans.load(Relaxed), state.crew.len());
            let wanted = state.listed.iter().map(|slot| slot.threads).max().unwrap_or(1);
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
                    self.pause(now - idle_since, polled);
                }
            }
        }
    }

    fn clock(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// Polls each of `slots` once. Returns the time that it took if any wants more CPU, the time now, and
    /// what it found.
    fn poll(&self, own: &Member, slots: &[Arc<Slot>]) -> (Duration, Instant, Polled) {
        let start = Instant::now();
        own.steps.fetch_add(1, Relaxed);
        let polls = slots.iter().map(|slot| slot.poll(&|| self.clock()));
        let polled = polls.fold(Polled::default(), Polled::and);
        own.steps.fetch_add(1, Relaxed);
        let now = if polled.was_busy { Instant::now() } else { start };
        let busy = if polled.wants_cpu { now - start } else { Duration::ZERO };
        (busy.saturating_sub(polled.blocked), now, polled)
    }

    fn pause(&self, idle: Duration, polled: Polled) {
        let until_due =
            polled.due.map(|due| Duration::from_nanos(due.saturating_sub(self.clock())));
        let for_disk = polled.disk_latency.and_then(|latency| DISK.sleep_after(latency));
        let sleep = IDLE.sleep_after(idle).or(for_disk);
        let sleep = sleep.filter(|_| until_due.is_none_or(|time| time >= IDLE.spin));
        let Some(sleep) = sleep else { return thread::yield_now() };
        // A doorbell that just misses this count waits for the sleep, as a GPU's does.
        self.sleepers.fetch_add(1, Relaxed);
        thread::park_timeout(until_due.map_or(sleep, |time| sleep.min(time / 2)));
        self.sleepers.fetch_sub(1, Relaxed);
    }

    fn supervise(&'static self) {
        loop {
            thread::sleep(SUPERVISOR_INTERVAL);
            let mut state = self.state.lock();
            let before = (state.listed.len(), state.crew.len());
            for slot in state.listed.extract_if(.., |slot| slot.is_dormant()) {
                slot.is_listed.store(false, Relaxed);
            }
            let is_wanted = !state.listed.is_empty();
            state.crew.retain(|member| {
                let steps = member.steps.load(Relaxed);
                let is_stuck = member.seen.swap(steps, Relaxed) == steps && steps % 2 == 1;
                is_wanted && !is_stuck
            });
            if before != (state.listed.len(), state.crew.len()) {
                self.plans.fetch_add(1, Relaxed);
            }
            if is_wanted && state.crew.is_empty() {
                // If that fails, the next round tries again.
                let _ = self.hire(&mut state);
            }
            drop(state);
            if !is_wanted {
                thread::park();
            }
        }
    }
}
