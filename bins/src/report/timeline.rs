//! The rate second by second, with a real drive's temperature and throttling.

use std::time::Duration;

use nvm_gpu::internals::{spec::log::Health, volume::Volume};
use serde::Serialize;

/// A longer run has longer intervals instead of more.
const MOST_SAMPLES: usize = 4096;

#[derive(Clone, Copy)]
struct Sample {
    time: Duration,
    commands: u64,
    health: Option<Health>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    /// When it ended.
    pub seconds: f64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub celsius: Option<i32>,
    /// Both count from the start of the drive's life.
    pub throttle_count: Option<u64>,
    pub throttle_seconds: Option<u64>,
}

pub struct Timeline {
    samples: Vec<Sample>,
    step: Duration,
    /// Before the run and after it.
    ends: [Option<Health>; 2],
}

impl Default for Timeline {
    fn default() -> Self {
        Self { samples: Vec::new(), step: Duration::from_secs(1), ends: [None; 2] }
    }
}

/// A drive that will not tell is no reason to fail a run. A stripe is as hot as its hottest member,
/// and throttles whenever one does.
fn health(drive: &Volume) -> Option<Health> {
    drive.transports().find_map(|transport| transport.pci_address())?;
    let all: Option<Vec<_>> = drive.controllers().map(|one| one.health().ok()).collect();
    all?.into_iter().reduce(|all, one| Health {
        celsius: all.celsius.max(one.celsius),
        throttle_count: all.throttle_count + one.throttle_count,
        throttle_seconds: all.throttle_seconds + one.throttle_seconds,
    })
}

impl Timeline {
    pub fn begin(drive: &Volume) -> Self {
        Self { ends: [health(drive), None], ..Self::default() }
    }

    /// Call this often with the totals so far. It keeps one sample for each step.
    pub fn note(&mut self, time: Duration, commands: u64, drive: &Volume) {
        self.note_with(time, commands, || health(drive));
    }

    fn note_with(
        &mut self,
        time: Duration,
        commands: u64,
        health: impl FnOnce() -> Option<Health>,
    ) {
        let steps = |time: Duration| time.as_nanos() / self.step.as_nanos();
        if steps(time) <= self.samples.last().map_or(0, |last| steps(last.time)) {
            return;
        }
        self.samples.push(Sample { time, commands, health: health() });
        if self.samples.len() == MOST_SAMPLES {
            self.samples = self.samples.iter().copied().skip(1).step_by(2).collect();
            self.step *= 2;
        }
    }

    pub fn end(&mut self, drive: &Volume) {
        self.ends[1] = health(drive);
    }

    /// Whether the drive slowed down to cool during the run.
    pub fn throttled(&self) -> bool {
        let counters = |health: Health| (health.throttle_count, health.throttle_seconds);
        matches!(self.ends, [Some(before), Some(after)] if counters(before) != counters(after))
    }

    /// The last interval ends with the run, and takes in a sample that is too near for a rate.
    pub(super) fn intervals(&self, elapsed: Duration, commands: u64, bytes: u64) -> Vec<Interval> {
        let start = Sample { time: Duration::ZERO, commands: 0, health: None };
        let inner =
            self.samples.iter().copied().filter(|sample| sample.time + self.step / 2 <= elapsed);
        let end = Sample { time: elapsed, commands, health: self.ends[1] };
        let samples: Vec<_> = [start].into_iter().chain(inner).chain([end]).collect();
        let interval = |pair: &[Sample]| {
            let (from, to) = (pair[0], pair[1]);
            let iops = to.commands.saturating_sub(from.commands) as f64
                / (to.time - from.time).as_secs_f64().max(1e-9);
            Interval {
                seconds: to.time.as_secs_f64(),
                iops,
                bytes_per_second: iops * bytes as f64 / commands.max(1) as f64,
                celsius: to.health.and_then(|health| health.celsius),
                throttle_count: to.health.map(|health| health.throttle_count),
                throttle_seconds: to.health.map(|health| health.throttle_seconds),
            }
        };
        samples.windows(2).map(interval).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intervals(tenths: u64, commands_by: impl Fn(u64) -> u64) -> Vec<Interval> {
        let (mut timeline, time) =
            (Timeline::default(), |tenth| Duration::from_millis(100 * tenth));
        (0..tenths).for_each(|tenth| timeline.note_with(time(tenth), commands_by(tenth), || None));
        timeline.intervals(time(tenths), commands_by(tenths), 512 * commands_by(tenths))
    }

    #[test]
    fn a_stall_shows_in_its_second() {
        let intervals = intervals(32, |tenth| 10 * (tenth.min(10) + tenth.saturating_sub(20)));
        let rates: Vec<_> = intervals
            .iter()
            .map(|one| (one.seconds, one.iops.round(), one.bytes_per_second.round()))
            .collect();
        assert_eq!(rates, [(1.0, 100.0, 51200.0), (2.0, 0.0, 0.0), (3.2, 100.0, 51200.0)]);
    }

    #[test]
    fn a_long_run_has_longer_intervals() {
        let intervals = intervals(864_000, |tenth| 10 * tenth);
        assert!((MOST_SAMPLES / 2..=MOST_SAMPLES).contains(&intervals.len()));
        assert!(intervals.iter().all(|interval| interval.iops.round() == 100.0));
    }
}
