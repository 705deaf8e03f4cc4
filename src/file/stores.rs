//! Copying runs into the page cache. The CPU's own writes, a GPU's lists and its commands all come here.
//!
//! Write calls to one file wait for each other, and each costs microseconds. Stores through the mapping do
//! neither. A store that the file system cannot take raises SIGBUS, which `sigbus.rs` turns into a broken
//! mapping. The same bytes then go to a write call, which names the cause.

use std::{collections::BTreeSet, mem, sync::Arc};

use super::{Action, FileSet, OpenFile, Run};
use crate::Result;

/// A series of stores, which count as one write in flight until this is finished or dropped.
pub struct Stores {
    files: Arc<FileSet>,
    serial: u64,
    /// The numbers of the files that may have been stored to.
    written: BTreeSet<usize>,
}

impl Stores {
    pub fn new(files: &Arc<FileSet>) -> Self {
        let serial = files.health.write_jobs.begin();
        Self { files: files.clone(), serial, written: BTreeSet::new() }
    }

    /// Stores `runs` in order, whose offsets are the set's addresses, and returns how many it has stored. It
    /// stops at the first that is not cached, or not all in one file.
    ///
    /// # Safety
    /// Each run's memory must be readable.
    pub unsafe fn store(&mut self, runs: &[Run]) -> Result<usize> {
        let (files, mut stored) = (&*self.files, 0);
        let Some(mapping) = files.mapping_for_stores() else { return Ok(0) };
        let layout = &files.descriptors.layout;
        let mut current_file = 0..0;
        for run in runs {
            let addresses = run.range();
            if !files.is_cached(addresses.clone()) {
                break;
            }
            if addresses.start < current_file.start || current_file.end < addresses.end {
                let first = layout.pieces(addresses.clone()).next();
                let Some((number, _)) = first.filter(|(_, own)| *own == addresses) else { break };
                if !self.written.contains(&number) {
                    open_checked(files, number)?.touch();
                    files.usage().note_buffered(Action::Write { durable: false });
                    self.written.insert(number);
                }
                current_file = layout.files[number].addresses();
            }
            stored += 1;
        }
        // SAFETY: the mapping is writable, each run is inside a file, and the caller vouches for its memory.
        mapping.for_each_prefetched(&runs[..stored], |run| unsafe { mapping.copy_in(run) });
        Ok(if mapping.has_taken_stores() { stored } else { 0 })
    }

    /// An error if a file was truncated or deleted meanwhile, which no store would have shown.
    pub fn finish(self) -> Result<()> {
        self.written.iter().try_for_each(|&number| open_checked(&self.files, number).map(drop))
    }
}

/// The file `number`, if it still has its length and its name.
fn open_checked(files: &FileSet, number: usize) -> Result<Arc<OpenFile>> {
    let file = files.descriptors.open(number)?;
    files.health.check_writable(&file, None).map_err(|error| files.in_file(&file, error))?;
    Ok(file)
}

impl Drop for Stores {
    fn drop(&mut self) {
        for number in mem::take(&mut self.written) {
            self.files.health.mark_unsynced(number);
            self.files.health.stored.lock().insert(number);
        }
        self.files.health.write_jobs.end(self.serial);
    }
}
