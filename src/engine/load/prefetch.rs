//! Bringing a load's uncached bytes into the page cache, a whole zone at a time.
//!
//! If all of a load's threads read a cold file with `pread`, their read-ahead windows overlap, and they
//! spend several cores contending for the disk's queue.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use super::steps::Entry;
use crate::file::{FILL_THREADS, Files, ZONE, Zones};

pub struct Prefetcher {
    zones: Zones,
    /// A semaphore: the channel holds a message for each thread that is reading the disk.
    readers: (Sender<()>, Receiver<()>),
}

impl Prefetcher {
    /// `None` if the files have no disk, or cannot be mapped.
    pub fn new(files: &Arc<dyn Files>) -> Option<Self> {
        let zones = Zones::new(files.clone()).ok().filter(|_| !files.is_in_memory())?;
        Some(Self { zones, readers: crossbeam_channel::bounded(FILL_THREADS as usize) })
    }

    /// Returns once the zones of `step` have been read, if they can be.
    pub fn fetch(&self, step: &[Entry]) {
        let mut next = 0;
        for &[offset, bytes, ..] in step {
            let zones = (offset / ZONE).max(next)..(offset + bytes).div_ceil(ZONE);
            next = next.max(zones.end);
            if !zones.clone().all(|zone| self.zones.is_cached(zone)) {
                // Neither call can fail, since both ends of the channel are here.
                let _ = self.readers.0.send(());
                self.zones.load(zones);
                let _ = self.readers.1.recv();
            }
        }
    }
}
