//! What the queues' threads share: a barrier that a failure breaks, and the first error.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use nvm_gpu::{Error, Result, error, internals::wait::Backoff};

use super::samples::{Samples, Work};

struct State {
    arrived: usize,
    work: Work,
    /// When the threads last left the barrier.
    opened: Instant,
    /// Whether any thread wanted more in the last round, and in this one so far.
    go_on: bool,
    go_on_next: bool,
    aggregate: Samples,
}

pub struct Barrier {
    threads: usize,
    state: Mutex<State>,
    round: AtomicU64,
    /// When the measured part began.
    pub started: OnceLock<Instant>,
    pub failed: Arc<AtomicBool>,
    pub error: OnceLock<Error>,
}

impl Barrier {
    pub fn new(threads: usize, keeps_rows: bool) -> Self {
        let aggregate = Samples::new(None, keeps_rows);
        let state = State {
            arrived: 0,
            work: Work::default(),
            opened: Instant::now(),
            go_on: true,
            go_on_next: false,
            aggregate,
        };
        let (round, started, failed, error) = Default::default();
        Self { threads, state: Mutex::new(state), round, started, failed, error }
    }

    /// Stops every thread. Only the first error is kept: the others follow from it.
    pub fn fail(&self, error: Error) {
        self.error.get_or_init(|| error);
        self.failed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.failed.load(Ordering::Relaxed) { Err(error!(Aborted, "stopped")) } else { Ok(()) }
    }

    /// Waits for all threads. Their `work` since the last round, if any, is one aggregate sample.
    /// Returns whether any of them wants to go on.
    pub fn wait(&self, work: Work, wants_more: bool) -> Result<bool> {
        let lock = || self.state.lock().expect("no thread panics with the lock");
        let mut state = lock();
        let round = self.round.load(Ordering::Relaxed);
        state.work += work;
        state.go_on_next |= wants_more;
        state.arrived += 1;
        if state.arrived == self.threads {
            let (work, now) = (std::mem::take(&mut state.work), Instant::now());
            let time = now - std::mem::replace(&mut state.opened, now);
            if work.commands > 0 && self.threads > 1 {
                state.aggregate.record(work, time)?;
            }
            (state.arrived, state.go_on) = (0, std::mem::take(&mut state.go_on_next));
            self.started.get_or_init(|| now);
            self.round.store(round + 1, Ordering::Relaxed);
            return Ok(state.go_on);
        }
        drop(state);
        // Waking from a sleep would add to the next sample, so it yields for a while first.
        let start = Instant::now();
        while self.round.load(Ordering::Relaxed) == round {
            self.check()?;
            Backoff::SPIN.pause(start.elapsed());
        }
        // No later round can end before this thread has come to it.
        Ok(lock().go_on)
    }

    pub fn into_aggregate(self) -> Samples {
        self.state.into_inner().expect("no thread panics with the lock").aggregate
    }
}
