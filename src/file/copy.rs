//! Copying runs out of the page cache. The CPU's own reads and a GPU's lists both come here.

use std::{ops::Range, time::Instant};

use super::{Engine, FileSet, Run, mapping::Mapping, residency::Presence};
use crate::Result;

/// The latest file that runs were copied from, and how far. One check of a file vouches for all those runs.
struct CopiedFile {
    number: usize,
    /// All of the file's addresses.
    addresses: Range<u64>,
    end: u64,
}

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
        let (missed_before, start) = (missed.len(), Instant::now());
        // SAFETY: the caller's promise.
        let is_copied =
            self.mapping().is_some_and(|it| unsafe { self.copy_from(it, runs, missed) });
        if !is_copied {
            // Read calls find out which of these bytes can still be read.
            missed.truncate(missed_before);
            missed.extend(runs);
        } else if missed.len() - missed_before < runs.len() {
            self.note(Engine::Mmap);
            self.residency.after_copies(start.elapsed());
        }
        Ok(())
    }

    /// Returns whether the copies can be trusted.
    ///
    /// # Safety
    /// As for `copy_cached`.
    unsafe fn copy_from(&self, mapping: &Mapping, runs: &[Run], missed: &mut Vec<Run>) -> bool {
        let layout = &self.descriptors.layout;
        let still_has = |file: &CopiedFile| self.confirm_copies(mapping, file.number, file.end);
        let mut latest = None::<CopiedFile>;
        for run in mapping.prefetching(runs) {
            let Range { start, end } = run.range();
            if !self.is_cached(start..end) {
                missed.push(*run);
                continue;
            }
            // SAFETY: the caller's promise.
            unsafe { mapping.copy_out(run) };
            if let Some(file) = &mut latest
                && file.addresses.start <= start
                && end <= file.addresses.end
            {
                file.end = file.end.max(end);
                continue;
            }
            for (number, own) in layout.pieces(start..end) {
                let addresses = layout.files[number].addresses();
                let earlier = latest.replace(CopiedFile { number, addresses, end: own.end });
                if !earlier.as_ref().is_none_or(still_has) {
                    return false;
                }
            }
        }
        latest.as_ref().is_none_or(still_has)
    }
}
