//! Reading much of a file set once, on many threads, as a load does.
//!
//! If all of those threads read a cold file with `pread`, their read-ahead windows overlap, and they spend
//! several cores contending for the disk's queue. So a few at a time bring whole zones in first.

use std::{fs::File, ops::Range, sync::Arc};

use crossbeam_channel::{Receiver, Sender};

use super::{FileSet, OpenFile, Segment, ZONE, probe::read_once, warmer::FILL_THREADS};
use crate::{ErrorKind, Result};

/// What the threads of one load share.
pub struct BulkSource {
    files: Arc<FileSet>,
    /// Whether the files have a disk, and zones that can be filled.
    fills_zones: bool,
    /// A semaphore: the channel holds a message for each thread that is reading the disk.
    enter: Sender<()>,
    leave: Receiver<()>,
}

impl BulkSource {
    /// A source of the bytes of `files`.
    pub fn new(files: Arc<FileSet>) -> Self {
        let (enter, leave) = crossbeam_channel::bounded(FILL_THREADS as usize);
        let fills_zones = !files.is_in_memory() && files.zone_mappings().is_ok();
        Self { files, fills_zones, enter, leave }
    }

    /// A reader for one thread.
    pub fn reader(&self) -> BulkReader<'_> {
        BulkReader { source: self, filled: 0..0, current: None }
    }
}

/// The file that a reader is in.
struct Current {
    number: usize,
    file: Arc<OpenFile>,
    /// A descriptor that reads ahead, for this thread alone.
    sequential: Option<File>,
}

impl Current {
    fn descriptor(&self) -> &File {
        self.sequential.as_ref().unwrap_or(self.file.file())
    }
}

/// One thread's reads, which wait for the disk.
pub struct BulkReader<'a> {
    source: &'a BulkSource,
    /// The zones of the last read.
    filled: Range<u64>,
    current: Option<Current>,
}

impl BulkReader<'_> {
    /// Fills `data` from byte `offset` of the set, through the page cache.
    pub fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        let (files, mut done) = (&self.source.files, 0);
        for span in files.descriptors.layout.spans(offset..offset + data.len() as u64) {
            let Range { start: first, end: after } = span.addresses;
            let start = (span.offset - offset) as usize;
            let end = start + (after - first) as usize;
            data[done..start].fill(0);
            self.fill_zones(&span.addresses);
            self.read_file(span.file, first, &mut data[start..end])?;
            done = end;
        }
        data[done..].fill(0);
        Ok(())
    }

    fn fill_zones(&mut self, bytes: &Range<u64>) {
        let BulkSource { files, fills_zones, enter, leave } = self.source;
        let zones = bytes.start / ZONE..bytes.end.div_ceil(ZONE);
        let is_cached = |zone| self.filled.contains(&zone) || files.is_zone_cached(zone);
        if let Some(mappings) =
            files.mappings().filter(|_| *fills_zones && !zones.clone().all(is_cached))
        {
            // Neither call can fail, since both ends of the channel are here.
            let _ = enter.send(());
            mappings.load(&zones);
            let _ = leave.recv();
        }
        self.filled = zones;
    }

    /// Makes the file `number` the current one. Returns that file, and the offset of `address` in it.
    fn seek(&mut self, number: usize, address: u64) -> Result<(&Current, u64)> {
        let files = &self.source.files;
        let current = match self.current.take().filter(|current| current.number == number) {
            Some(current) => current,
            None => {
                let file = files.descriptors.open(number)?;
                // A second descriptor of a writable file would pass for another writer.
                let sequential = if files.is_writable() { None } else { file.reopen(0).ok() };
                Current { number, file, sequential }
            }
        };
        #[cfg(feature = "internals")]
        // A test's interceptor may stall the read.
        let _ = files.health.allowance(super::Action::Read);
        Ok((
            self.current.insert(current),
            files.descriptors.layout.files[number].offset_of(address),
        ))
    }

    fn read_file(&mut self, number: usize, address: u64, data: &mut [u8]) -> Result<()> {
        let files = &self.source.files;
        match self.seek(number, address) {
            Ok((current, offset)) => current.file.read_through(current.descriptor(), offset, data),
            Err(cause) => {
                let to = [Segment { start: data.as_mut_ptr(), length: data.len() }].into_iter();
                let has_lost_name = cause.kind() == ErrorKind::Invalid;
                // SAFETY: the segment is `data`.
                let is_read = has_lost_name && unsafe { files.copy_mapped(number, address, to) };
                if is_read { Ok(()) } else { Err(cause) }
            }
        }
    }

    /// Does all that may wait before a read of `bytes`. There is no result unless one file has them all.
    pub fn prefetch(&mut self, bytes: Range<u64>) -> Option<Prefetched<'_>> {
        let span = self.source.files.descriptors.layout.spans(bytes.clone()).next()?;
        if span.addresses.end - span.addresses.start != bytes.end - bytes.start {
            return None;
        }
        self.fill_zones(&span.addresses);
        let (current, offset) = self.seek(span.file, span.addresses.start).ok()?;
        // tmpfs refuses the flag, and has no disk to wait for.
        let flags = if current.file.is_in_memory() { 0 } else { libc::RWF_NOWAIT };
        Some(Prefetched { file: current.descriptor(), offset, flags })
    }
}

/// Bytes of one file that are probably in the page cache.
pub struct Prefetched<'a> {
    file: &'a File,
    offset: u64,
    flags: i32,
}

impl Prefetched<'_> {
    /// Fills `data` without waiting for the disk. Returns whether all of it could be filled so.
    pub fn read_now(&self, data: &mut [u8]) -> bool {
        read_once(self.file, self.offset, data, self.flags).is_ok_and(|read| read == data.len())
    }
}
