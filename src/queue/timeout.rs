//! Confirming timeouts where the controller is a part of this process.
//!
//! A stopped process stops its software controller and its doorbell relay, but not its kernels. So
//! a kernel that finds a command overdue asks the host for an acknowledgement first, which only a
//! running process can give.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::sys;
use crate::{
    Error, Result,
    cuda::{Device, PinnedMemory},
    nvme::dma::Length,
};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A longer time between two polls means that the process did not run.
const PAUSE: Duration = Duration::from_millis(75);

/// Notices when this process has not run.
struct PauseTracker {
    timeout: Duration,
    last_poll: Instant,
    grace_until: Instant,
}

impl PauseTracker {
    /// Whether the controller is still making up for a pause. It gets as long as the pause was, and
    /// at most a timeout.
    fn in_grace(&mut self, now: Instant) -> bool {
        let gap = now - std::mem::replace(&mut self.last_poll, now);
        if gap > PAUSE {
            self.grace_until = self.grace_until.max(now + gap.min(self.timeout.max(PAUSE)));
        }
        now < self.grace_until
    }
}

/// A thread that acknowledges kernels' timeouts, until this is dropped.
pub struct TimeoutMonitor {
    ack: PinnedMemory,
    _quit: Sender<()>,
}

impl TimeoutMonitor {
    pub fn start(device: &dyn Device, timeout: Duration) -> Result<Self> {
        let ack = PinnedMemory::new(device, Length(4))?;
        let ((_quit, quit), memory) = (crossbeam_channel::bounded(0), ack.clone());
        let run = move || {
            let (word, now) = (memory.word(0), Instant::now());
            let mut pauses = PauseTracker { timeout, last_poll: now, grace_until: now };
            while quit.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // An acknowledgement lasts one poll, so that it cannot be used during a later pause.
                let (in_grace, ack) = (pauses.in_grace(Instant::now()), word.load(Relaxed));
                if ack != sys::NVM_TIMEOUT_ACK_NONE {
                    let is_late = ack == sys::NVM_TIMEOUT_ACK_REQUESTED && !in_grace;
                    word.store(if is_late { sys::NVM_TIMEOUT_ACK_CONFIRMED } else { 0 }, Relaxed);
                }
            }
        };
        std::thread::Builder::new()
            .name("nvm-timeouts".into())
            .spawn(run)
            .map_err(|cause| Error::os("cannot start the timeout monitor", cause))?;
        Ok(Self { ack, _quit })
    }

    /// The GPU's address of the word that holds an `nvm_timeout_ack`.
    pub fn address(&self) -> u64 {
        self.ack.device_address()
    }

    /// Withdraws an acknowledgement for commands that a reset has removed.
    pub fn clear(&self) {
        self.ack.word(0).store(sys::NVM_TIMEOUT_ACK_NONE, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_excused_for_as_long_but_at_most_a_timeout() {
        for (pause, expected) in [(25, 0), (200, 200), (60_000, 1000)] {
            let start = Instant::now();
            let timeout = Duration::from_secs(1);
            let mut pauses = PauseTracker { timeout, last_poll: start, grace_until: start };
            let polls = (0..).map(|poll| start + Duration::from_millis(pause + 25 * poll));
            assert_eq!(25 * polls.take_while(|&now| pauses.in_grace(now)).count(), expected);
        }
    }
}
