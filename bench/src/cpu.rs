//! What a measurement costs in CPU time.

use std::time::{Duration, Instant};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use nvm_gpu::Result;

/// A rate, and the CPU cores that were busy meanwhile.
#[derive(Clone, Copy)]
pub struct Cost {
    pub rate: f64,
    pub cores: f64,
}

/// That of this process, and of its children that have ended.
fn cpu_time() -> Duration {
    let used = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].into_iter().flat_map(getrusage);
    let micros = used.map(|used| (used.user_time() + used.system_time()).num_microseconds());
    Duration::from_micros(micros.sum::<i64>() as u64)
}

impl Cost {
    /// Of one run, which returns its rate.
    pub fn of(run: impl FnOnce() -> Result<f64>) -> Result<Self> {
        let (start, before) = (Instant::now(), cpu_time());
        let rate = run()?;
        Ok(Self { rate, cores: (cpu_time() - before).div_duration_f64(start.elapsed()) })
    }

    /// Of the run with the median rate.
    pub fn middle(mut runs: Vec<Self>) -> Self {
        runs.sort_by(|one, other| one.rate.total_cmp(&other.rate));
        runs[runs.len() / 2]
    }

    /// The same, with its rate in another unit.
    #[must_use]
    pub fn times(self, factor: f64) -> Self {
        Self { rate: self.rate * factor, ..self }
    }
}
