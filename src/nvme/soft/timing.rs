//! When an emulated drive completes a command.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

/// The timing keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    /// From a command's fetch to its completion.
    pub latency: Duration,
    /// What a slow command takes instead.
    pub tail: Duration,
    /// The share of commands that are slow.
    pub tail_share: f64,
    /// The most commands a second, over all queues.
    pub iops: Option<u64>,
    /// Whether commands overtake each other.
    pub reorder: bool,
    /// Of every random choice.
    pub seed: u64,
}

impl Timing {
    /// The most that a command is held back at random, so that later ones overtake it.
    pub fn jitter(&self) -> Duration {
        Duration::from_micros(if self.reorder { 50 } else { 0 })
    }

    /// The time between commands under the `iops` cap, in 1/256 ns. Zero without a cap.
    pub fn interval(&self) -> u64 {
        self.iops.map_or(0, |iops| 256_000_000_000u64.div_ceil(iops))
    }

    /// Whether every command completes as soon as it can.
    pub fn is_immediate(&self) -> bool {
        self.latency.is_zero() && self.tail_share == 0.0 && self.iops.is_none() && !self.reorder
    }

    /// When a command fetched at `now` is due, in nanoseconds. `next_slot` is the cap's clock.
    pub(super) fn due(&self, now: u64, next_slot: &AtomicU64, random: &mut fastrand::Rng) -> u64 {
        let mut start = now;
        if self.iops.is_some() {
            next_slot.fetch_max(now * 256, Ordering::Relaxed);
            start =
                (next_slot.fetch_add(self.interval(), Ordering::Relaxed) + self.interval()) / 256;
        }
        let service = if random.f64() < self.tail_share { self.tail } else { self.latency };
        start + service.as_nanos() as u64 + random.u64(..=self.jitter().as_nanos() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvme::soft::EmuConfig;

    fn dues(keys: &str, count: usize) -> Vec<u64> {
        let timing = EmuConfig::parse(keys).unwrap().timing;
        let (next_slot, mut random) = (AtomicU64::new(0), fastrand::Rng::with_seed(1));
        (0..count).map(|_| timing.due(1000, &next_slot, &mut random)).collect()
    }

    #[test]
    fn the_tail_takes_its_share() {
        let dues = dues("latency=80us,tail=5ms@0.01", 100_000);
        assert!(dues.iter().all(|&due| due == 81_000 || due == 5_001_000));
        assert!((900..1100).contains(&dues.iter().filter(|&&due| due > 81_000).count()));
    }

    #[test]
    fn the_cap_spaces_commands() {
        assert_eq!(dues("iops=1000", 3), [1_001_000, 2_001_000, 3_001_000]);
    }
}
