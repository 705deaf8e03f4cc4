//! Reads, writes and flushes that the CPU makes for itself, with no NVMe command.
//!
//! Cached bytes are copied straight from the mapping. Whatever could wait for the disk runs on the set's
//! pool, with a buffer of its own. So a caller can give up on a stuck call, which then touches none of the
//! caller's memory.

use std::{
    ops::{AddAssign, Range},
    ptr, slice,
    sync::Arc,
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender};

use super::{
    Action, FileSet, Segment, Tag, health,
    job::Piece,
    residency::{FaultCheck, Presence},
};
use crate::{Result, wait};

/// The reads that one call has in flight.
const DEPTH: usize = 32;
/// The most bytes in one read.
const READ_BYTES: u64 = 256 << 10;
/// The bytes, and the pieces, that are handed to the pool at once to be written.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_PIECES: usize = 4096;

/// Where a call's bytes came from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Served {
    /// The bytes that were copied from the page cache.
    pub cached: u64,
    /// The bytes that took a system call or a command.
    pub fetched: u64,
}

impl AddAssign for Served {
    fn add_assign(&mut self, more: Self) {
        self.cached += more.cached;
        self.fetched += more.fetched;
    }
}

fn piece(action: Action, file: usize, bytes: Range<u64>, start: *mut u8) -> Piece {
    let segments = vec![Segment { start, length: (bytes.end - bytes.start) as usize }];
    Piece { tag: Tag::default(), action, file, bytes, segments, _owner: Arc::new(()) }
}

/// Runs `task` on the pool. The task's hold on the files ends before its result arrives, so a caller that
/// then closes them finds them free.
fn spawn<T: Send + 'static>(
    files: &Arc<FileSet>,
    results: &Sender<T>,
    task: impl FnOnce(&Arc<FileSet>) -> T + Send + 'static,
) {
    let (own, results) = (files.clone(), results.clone());
    files.pool.run(move || {
        let result = task(&own);
        drop(own);
        // A caller that has given up wants no result.
        let _ = results.send(result);
    });
}

/// The next result of the pool's.
fn receive<T>(results: &Receiver<Result<T>>, timeout: Duration) -> Result<T> {
    wait::receive(results, timeout)?.unwrap_or_else(|| Err(health::stuck()))
}

/// Bytes that the pool has read.
struct Fetched {
    buffer: Vec<u8>,
    /// The part of the buffer that is wanted.
    wanted: Range<usize>,
    /// Where that goes.
    address: u64,
}

/// Reads `bytes` of the set, which are all in the file `number`. It waits for the disk.
fn fetch(
    files: &Arc<FileSet>,
    number: usize,
    bytes: Range<u64>,
    direct: bool,
    address: u64,
) -> Result<Fetched> {
    let unit = files.direct_alignment.filter(|_| direct).unwrap_or(1);
    let placement = &files.descriptors.layout.files[number];
    let blocks = (bytes.start / unit * unit).max(placement.start)
        ..bytes.end.next_multiple_of(unit).min(placement.end());
    let mut buffer = vec![0u8; (blocks.end - blocks.start + unit) as usize];
    let first = buffer.as_ptr().align_offset(unit as usize);
    let skipped = first + (bytes.start - blocks.start) as usize;
    // The piece is run to its end here, so the buffer outlives it.
    piece(Action::Read, number, blocks, buffer[first..].as_mut_ptr()).run(files, direct).map_err(
        |error| error.context(format!("cannot read {} at byte {}", files.name(), bytes.start)),
    )?;
    Ok(Fetched { buffer, wanted: skipped..skipped + (bytes.end - bytes.start) as usize, address })
}

type Channel<T> = (Sender<T>, Receiver<T>);

/// The reads of one call, from any file sets.
pub struct Reads {
    timeout: Duration,
    channel: Option<Channel<Result<Fetched>>>,
    in_flight: usize,
    /// The bytes that have been copied since the caller's interrupt hook was last asked.
    copied: u64,
    faults: FaultCheck,
    served: Served,
}

impl Reads {
    /// Each read may take `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            channel: None,
            in_flight: 0,
            copied: 0,
            faults: FaultCheck::default(),
            served: Served::default(),
        }
    }

    /// Starts to read `bytes` of `files` to `address`. Bytes that no file has read as zeros.
    ///
    /// # Safety
    /// That many bytes must be writable at `address` until this is finished or dropped.
    pub unsafe fn add(
        &mut self,
        files: &Arc<FileSet>,
        bytes: Range<u64>,
        address: u64,
    ) -> Result<()> {
        files.health.check_readable()?;
        let place = |offset: u64| address + (offset - bytes.start);
        // SAFETY: the caller's promise, since each gap is among `bytes`.
        let zero = |gap: Range<u64>| unsafe {
            (place(gap.start) as *mut u8).write_bytes(0, (gap.end - gap.start) as usize)
        };
        let mut done = bytes.start;
        for (number, own) in files.descriptors.layout.pieces(bytes.clone()) {
            zero(done..own.start);
            for start in own.clone().step_by(READ_BYTES as usize) {
                // SAFETY: the caller's promise.
                unsafe {
                    self.read(files, number, start..own.end.min(start + READ_BYTES), place(start))
                }?;
            }
            done = own.end;
        }
        zero(done..bytes.end);
        Ok(())
    }

    /// # Safety
    /// As for `add`.
    unsafe fn read(
        &mut self,
        files: &Arc<FileSet>,
        number: usize,
        bytes: Range<u64>,
        address: u64,
    ) -> Result<()> {
        let (length, presence) = (bytes.end - bytes.start, files.presence(number, &bytes));
        if presence == Presence::Cached {
            self.faults.after_copy(&files.residency);
            let to = Segment { start: address as *mut u8, length: length as usize };
            // SAFETY: the caller's promise.
            if unsafe { files.copy_mapped(number, bytes.start, [to].into_iter()) } {
                self.served.cached += length;
                self.copied += length;
                if self.copied >= READ_BYTES {
                    self.copied = 0;
                    wait::check_interrupt()?;
                }
                return Ok(());
            }
        }
        if self.in_flight == DEPTH {
            wait::check_interrupt()?;
            self.take_one()?;
        }
        let (sender, _) = self.channel.get_or_insert_with(crossbeam_channel::unbounded);
        spawn(files, sender, move |files| {
            let is_cached = presence == Presence::Unknown && files.learn_presence(number, &bytes);
            let is_miss = matches!(presence, Presence::Missing | Presence::Unknown) && !is_cached;
            let direct = is_miss && !files.policy.admits_miss(&bytes);
            fetch(files, number, bytes, direct, address)
        });
        self.in_flight += 1;
        self.served.fetched += length;
        Ok(())
    }

    /// Waits for one read of the pool's, and copies its bytes to their place.
    fn take_one(&mut self) -> Result<()> {
        let (_, results) = self.channel.as_ref().expect("a read is in flight");
        let Fetched { buffer, wanted, address } = receive(results, self.timeout)?;
        self.in_flight -= 1;
        let from = &buffer[wanted];
        // SAFETY: the caller of `add` keeps the place writable.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), address as *mut u8, from.len()) };
        Ok(())
    }

    /// Waits for all of the reads.
    pub fn finish(mut self) -> Result<Served> {
        while self.in_flight > 0 {
            self.take_one()?;
        }
        Ok(self.served)
    }
}

/// Writes that follow each other in one buffer.
#[derive(Default)]
struct Batch {
    buffer: Vec<u8>,
    /// The number of each piece's file, and the set's addresses.
    pieces: Vec<(usize, Range<u64>)>,
}

impl Batch {
    fn write(&mut self, files: &Arc<FileSet>) -> Result<()> {
        let mut start = self.buffer.as_mut_ptr();
        for (number, bytes) in self.pieces.drain(..) {
            let (first, length) = (bytes.start, (bytes.end - bytes.start) as usize);
            // The piece is run to its end here, so the buffer outlives it.
            piece(Action::Write { durable: false }, number, bytes, start)
                .run(files, false)
                .map_err(|error| {
                    error.context(format!("cannot write to {} at byte {first}", files.name()))
                })?;
            start = start.wrapping_add(length);
        }
        self.buffer.clear();
        Ok(())
    }
}

/// The writes of one call to one set. They arrive in order: the pool writes one batch while the caller
/// fills the next.
pub struct Writes<'a> {
    files: &'a Arc<FileSet>,
    timeout: Duration,
    filling: Batch,
    /// Gives back the batch that the pool has, if it has one.
    in_flight: Option<Receiver<Result<Batch>>>,
}

impl<'a> Writes<'a> {
    /// Each batch may take `timeout`.
    pub fn new(files: &'a Arc<FileSet>, timeout: Duration) -> Self {
        Self { files, timeout, filling: Batch::default(), in_flight: None }
    }

    /// Starts to write `bytes` of the set from `address`. Bytes that no file has are dropped.
    ///
    /// # Safety
    /// That many bytes must be readable at `address`.
    pub unsafe fn add(&mut self, bytes: Range<u64>, address: u64) -> Result<()> {
        let files = self.files;
        for (number, mut left) in files.descriptors.layout.pieces(bytes.clone()) {
            while !left.is_empty() {
                let length =
                    (left.end - left.start).min((BATCH_BYTES - self.filling.buffer.len()) as u64);
                let from = (address + (left.start - bytes.start)) as *const u8;
                // SAFETY: the caller's promise.
                self.filling
                    .buffer
                    .extend_from_slice(unsafe { slice::from_raw_parts(from, length as usize) });
                self.filling.pieces.push((number, left.start..left.start + length));
                left.start += length;
                if self.filling.buffer.len() == BATCH_BYTES
                    || self.filling.pieces.len() == BATCH_PIECES
                {
                    self.submit()?;
                }
            }
        }
        Ok(())
    }

    /// Waits for the batch in flight, and returns it empty.
    fn wait(&mut self) -> Result<Batch> {
        match self.in_flight.take() {
            Some(result) => receive(&result, self.timeout),
            None => Ok(Batch::default()),
        }
    }

    fn submit(&mut self) -> Result<()> {
        wait::check_interrupt()?;
        let empty = self.wait()?;
        let mut batch = std::mem::replace(&mut self.filling, empty);
        let (sender, result) = crossbeam_channel::bounded(1);
        // The batch counts as a write from now on, in case the caller gives up before it has begun.
        let serial = self.files.health.write_batches.begin();
        spawn(self.files, &sender, move |files| {
            let written = batch.write(files);
            files.health.write_batches.end(serial);
            written.map(|()| batch)
        });
        self.in_flight = Some(result);
        Ok(())
    }

    /// Waits for all of the writes.
    pub fn finish(mut self) -> Result<()> {
        if !self.filling.pieces.is_empty() {
            self.submit()?;
        }
        self.wait().map(drop)
    }
}

/// Moves the writes to `files` so far to stable storage. A sync that takes over `timeout` is left behind.
pub fn flush(files: &Arc<FileSet>, timeout: Duration) -> Result<()> {
    if !files.is_writable() {
        return Ok(());
    }
    files.wait_for_writes(timeout)?;
    let (sender, result) = crossbeam_channel::bounded(1);
    spawn(files, &sender, |files| files.sync());
    receive(&result, timeout)
        .map_err(|error| error.context(format!("cannot flush {}", files.name())))
}
