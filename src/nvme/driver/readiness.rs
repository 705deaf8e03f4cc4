//! Waiting for a drive's media. After a reset, a controller may be ready long before they are.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Result,
    nvme::spec::Completion,
    wait::{self, Backoff},
};

/// How long the media may take.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const RETRIES: Backoff =
    Backoff { spin: Duration::ZERO, divisor: 2, longest: Duration::from_millis(200) };

/// The open namespaces by id, each with its block size, and whether it has answered since the last
/// reset.
#[derive(Default)]
pub struct Readiness(BTreeMap<u32, (u64, bool)>);

impl Readiness {
    pub fn add(&mut self, nsid: u32, block_bytes: u64) {
        self.0.entry(nsid).or_insert((block_bytes, false));
    }

    /// The controller has been reset.
    pub fn forget(&mut self) {
        self.0.values_mut().for_each(|(_, is_ready)| *is_ready = false);
    }

    pub fn prove(&mut self, nsid: u32) {
        self.0.entry(nsid).and_modify(|(_, is_ready)| *is_ready = true);
    }

    /// A namespace that has yet to answer, and its block size.
    pub fn unproven(&self) -> Option<(u32, u64)> {
        self.0.iter().find_map(|(&nsid, &(block, is_ready))| (!is_ready).then_some((nsid, block)))
    }
}

/// Repeats a command while the drive says that it is not ready yet. Returns the last completion.
pub fn retry(mut run: impl FnMut() -> Result<Completion>) -> Result<Completion> {
    let is_final = |result: &Result<Completion>| {
        !result.as_ref().is_ok_and(|it| it.status.is_not_ready_yet())
            || wait::check_interrupt().is_err()
    };
    RETRIES.poll(TIMEOUT, || Some(run()).filter(is_final)).unwrap_or_else(run)
}
