//! How many rounds go into one launch. A GPU that drives a display ends a kernel after a few seconds.

use std::time::Duration;

use nvm_gpu::internals::{cuda::DeviceInfo, queue::QueueConfig};

use super::plan::Plan;

/// Under a watchdog, launches grow or shrink to take about this long.
const SHORT_LAUNCH: Duration = Duration::from_millis(150);
/// A lost command must be reported before the watchdog ends the kernel that waits for it.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1);

pub fn within_watchdog(options: QueueConfig, device: &DeviceInfo) -> QueueConfig {
    let longest = if device.watchdog { LONGEST_TIMEOUT } else { Duration::MAX };
    QueueConfig { timeout: options.timeout.min(longest), ..options }
}

pub struct Pace {
    most: u64,
    /// Under a watchdog, what is thought to be short.
    short: Option<u64>,
}

impl Pace {
    pub fn new(plan: &Plan, device: &DeviceInfo) -> Self {
        Self { most: plan.launch_rounds().unwrap_or(u64::MAX), short: device.watchdog.then_some(1) }
    }

    /// The most rounds for the next launch.
    pub fn rounds(&self) -> u64 {
        self.short.unwrap_or(u64::MAX).min(self.most)
    }

    /// That launch took this long.
    pub fn took(&mut self, elapsed: Duration) {
        let rounds = self.rounds();
        if let Some(short) = &mut self.short {
            let scale = (SHORT_LAUNCH.as_secs_f64() / elapsed.as_secs_f64()).min(2.0);
            *short = ((rounds as f64 * scale) as u64).max(1);
        }
    }
}
