//! Judging timeouts where the controller is a part of this process.
//!
//! A stopped process stops its software controller and its doorbell relay, but not its kernels. So
//! a kernel that finds a command overdue asks first, and only a running process can answer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::{Device, Shared, sys};
use crate::{
    Error, Result,
    dma::{HostMemory, Length},
    spec::PAGE,
};

const LOOK_EVERY: Duration = Duration::from_millis(25);
/// A longer time between two looks means that the process did not run.
const PAUSE: Duration = Duration::from_millis(75);

/// Follows when this process ran.
struct Alibi {
    timeout: Duration,
    last_look: Instant,
    excused_until: Instant,
}

impl Alibi {
    /// Whether the controller is still making up for a pause. It gets as long as the pause was, and
    /// at most a timeout.
    fn holds(&mut self, now: Instant) -> bool {
        let gap = now - std::mem::replace(&mut self.last_look, now);
        if gap > PAUSE {
            self.excused_until = self.excused_until.max(now + gap.min(self.timeout.max(PAUSE)));
        }
        now < self.excused_until
    }
}

/// A thread that answers kernels, until this is dropped.
pub struct Referee {
    verdict: Arc<HostMemory>,
    shared: Shared,
    _quit: Sender<()>,
}

impl Referee {
    pub fn start(device: &dyn Device, timeout: Duration) -> Result<Self> {
        let verdict = Arc::new(HostMemory::anonymous(Length(PAGE).padded(PAGE)?)?);
        let shared = device.share(&verdict)?;
        let ((_quit, quit), memory) = (crossbeam_channel::bounded(0), verdict.clone());
        let run = move || {
            let (word, now) = (memory.word(0), Instant::now());
            let mut alibi = Alibi { timeout, last_look: now, excused_until: now };
            while quit.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                // A verdict stands for one look, so that it cannot be used during a later pause.
                let (excused, asked) = (alibi.holds(Instant::now()), word.load(Relaxed));
                if asked != sys::NVM_TIMEOUT_ACK_NONE {
                    let late = asked == sys::NVM_TIMEOUT_ACK_REQUESTED && !excused;
                    word.store(if late { sys::NVM_TIMEOUT_ACK_CONFIRMED } else { 0 }, Relaxed);
                }
            }
        };
        std::thread::Builder::new()
            .name("nvm-referee".into())
            .spawn(run)
            .map_err(|cause| Error::os("cannot start a thread to judge timeouts", cause))?;
        Ok(Self { verdict, shared, _quit })
    }

    /// The GPU's address of the word that holds an `nvm_verdict`.
    pub fn address(&self) -> u64 {
        self.shared.address
    }

    /// Withdraws a verdict on commands that a reset has removed.
    pub fn clear(&self) {
        self.verdict.word(0).store(sys::NVM_TIMEOUT_ACK_NONE, Relaxed);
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
            let mut alibi = Alibi { timeout, last_look: start, excused_until: start };
            let looks = (0..).map(|look| start + Duration::from_millis(pause + 25 * look));
            assert_eq!(25 * looks.take_while(|&now| alibi.holds(now)).count(), expected);
        }
    }
}
