//! The bytes of one file set, or of a stripe of several, as calls and lists name them.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use super::{FileSet, Run, health};
use crate::{Result, wait};

/// Gives the member that holds a byte of a stripe, its offset there, and the bytes to the end of its unit.
pub type LocateInStripe = Box<dyn Fn(u64) -> (usize, u64, u64) + Send + Sync>;

/// One space of bytes over files.
pub struct FileSpace {
    pub(super) members: Vec<Arc<FileSet>>,
    pub(super) bytes: u64,
    stripe: Option<LocateInStripe>,
    /// The lists of writes that were given up on, and may yet land.
    pub(super) stuck_writes: Arc<AtomicU32>,
}

impl FileSpace {
    /// A space of `bytes`. Several `members` need a `stripe`.
    pub fn new(members: Vec<Arc<FileSet>>, bytes: u64, stripe: Option<LocateInStripe>) -> Self {
        Self { members, bytes, stripe, stuck_writes: Arc::default() }
    }

    /// The file set of each member.
    pub fn members(&self) -> &[Arc<FileSet>] {
        &self.members
    }

    fn locate(&self, offset: u64) -> (usize, u64, u64) {
        self.stripe.as_ref().map_or((0, offset, u64::MAX - offset), |locate| locate(offset))
    }

    /// Calls `each` with the number of every member that has any of `runs`, and with its parts of them, in
    /// order. Their offsets are then that set's addresses.
    pub(super) fn by_member(
        &self,
        runs: &[Run],
        mut each: impl FnMut(usize, &[Run]) -> Result<()>,
    ) -> Result<()> {
        if self.stripe.is_none() && !self.members[0].is_packed() {
            return each(0, runs);
        }
        let mut parts = vec![Vec::new(); self.members.len()];
        for unit in runs.iter().flat_map(|run| run.cut(|start, _| start + self.locate(start).2)) {
            let (member, offset, _) = self.locate(unit.offset);
            let layout = &self.members[member].descriptors.layout;
            parts[member].extend(layout.spans(offset..offset + unit.bytes).map(|span| Run {
                offset: span.addresses.start,
                bytes: span.addresses.end - span.addresses.start,
                address: unit.address + (span.offset - offset),
            }));
        }
        let mut used = parts.iter().enumerate().filter(|(_, runs)| !runs.is_empty());
        used.try_for_each(|(member, runs)| each(member, runs))
    }

    /// Whether `samples` pages among `bytes`, at random, are all in the page cache.
    pub fn seems_cached(&self, bytes: &Range<u64>, samples: u32) -> bool {
        bytes.is_empty()
            || (0..samples).all(|_| {
                let (member, offset, _) = self.locate(fastrand::u64(bytes.clone()));
                self.members[member].has_page_at(offset)
            })
    }

    /// Waits for the writes that their callers may have given up on, so that none lands on a later one.
    pub fn wait_for_late_writes(&self, timeout: Duration) -> Result<()> {
        for files in &self.members {
            files.wait_for_cpu_writes(timeout)?;
        }
        if wait::until(timeout, || self.stuck_writes.load(SeqCst) == 0)? {
            return Ok(());
        }
        Err(health::stuck().context(self.members[0].name()))
    }
}
