//! Copying runs out of the page cache. The CPU's own reads and a GPU's lists both come here.

use std::{ops::Range, time::Instant};

use super::{Engine, FileSet, Run, mapping::Mapping, residency::Presence};
use crate::Result;

impl FileSet {
    /// Whether these addresses can be copied with no wait for the disk.
    #[inline]
    pub(super) fn is_cached(&self, addresses: Range<u64>) -> bool {
        let is_cached = |(number, own)| self.presence(number, &own) == Presence::Cached;
        self.residency.is_known_cached(&addresses)
            || self.descriptors.layout.pieces(addresses).all(is_cached)
    }

    /// Fills the cached ones of `runs`, whose offsets are the set's addresses, and adds the others to
    /// `missed`.
    ///
    /// # Safety
    /// Each run's memory must be writable.
    pub(super) unsafe fn copy_cached(&self, runs: &[Run], missed: &mut Vec<Run>) -> Result<()> {
        self.health.check_readable()?;
        let Some(mapping) = self.mapping() else {
            missed.extend(runs);
            return Ok(());
        };
        let (mut cached, mut some) = (runs, Vec::new());
        if !self.residency.are_known_cached(runs) {
            for &run in runs {
                if self.is_cached(run.range()) { some.push(run) } else { missed.push(run) }
            }
            cached = &some;
        }
        if cached.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        // SAFETY: the caller's promise.
        mapping.for_each_prefetched(cached, |run| unsafe { mapping.copy_out(run) });
        self.residency.after_copies(start.elapsed());
        if self.files_still_have(mapping, cached) {
            self.note(Engine::Mmap);
        } else {
            // Read calls find out which of these bytes can still be read.
            missed.extend(cached);
        }
        Ok(())
    }

    /// Whether the copies of `runs` can be trusted. One check of a file vouches for all that came from it.
    fn files_still_have(&self, mapping: &Mapping, runs: &[Run]) -> bool {
        let layout = &self.descriptors.layout;
        if layout.files.len() == 1 {
            let end = runs.iter().map(|run| run.range().end).max().unwrap_or(0);
            return self.confirm_copies(mapping, 0, end.min(layout.files[0].end()));
        }
        let mut pieces = runs.iter().flat_map(|run| layout.pieces(run.range())).peekable();
        while let Some((number, Range { mut end, .. })) = pieces.next() {
            while let Some((_, more)) = pieces.next_if(|(next, _)| *next == number) {
                end = end.max(more.end);
            }
            if !self.confirm_copies(mapping, number, end) {
                return false;
            }
        }
        true
    }
}
