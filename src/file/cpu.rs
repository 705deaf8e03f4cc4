//! Reads, writes and flushes that the CPU makes for itself, with no NVMe command.
//!
//! Cached bytes are copied straight from and to the mapping. Whatever could wait for the disk runs on the
//! set's pool, with a buffer of its own. So a caller can give up on a stuck call, which then touches none of
//! the caller's memory.

use std::{
    mem,
    ops::{AddAssign, Range},
    slice,
    sync::Arc,
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender};

use super::{
    Action, FileSet, FileSpace, Run, Segment, Tag, health,
    job::Piece,
    residency::Presence,
    stores::Stores,
    uncached::{Bounce, Fetch, WriteCall},
};
use crate::{Result, wait};

/// The reads that one call has in flight.
const DEPTH: usize = 32;
/// The misses that are collected before any is read, so that neighbours can share a read.
const MOST_MISSES: usize = 1 << 16;
/// The bytes, and the runs, that are handed to the pool at once to be written.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_RUNS: usize = 4096;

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

/// A piece that is run to its end by a function that keeps its memory.
fn piece(action: Action, file: usize, bytes: Range<u64>, segments: Vec<Segment>) -> Piece {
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

/// Runs `task` on the pool, and waits for it for up to `timeout`.
fn run_within(
    files: &Arc<FileSet>,
    timeout: Duration,
    task: impl FnOnce(&Arc<FileSet>) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, result) = crossbeam_channel::bounded(1);
    spawn(files, &sender, task);
    receive(&result, timeout)
}

/// Makes the read of `fetch`. It waits for the disk.
fn read(files: &Arc<FileSet>, fetch: Fetch) -> Result<(Fetch, Bounce)> {
    let (file, addresses, bounce) = (fetch.file, &fetch.addresses, fetch.bounce(files));
    let is_miss = match files.presence(file, addresses) {
        Presence::Missing => true,
        Presence::Unknown => !files.learn_presence(file, addresses),
        Presence::Cached | Presence::Hidden => false,
    };
    piece(Action::Read, file, addresses.clone(), vec![bounce.segment])
        .run(files, is_miss && !files.policy.admits_miss(addresses))
        .map_err(|error| fetch.explain(files, error))?;
    Ok((fetch, bounce))
}

/// The reads of one call.
pub struct Reads<'a> {
    space: &'a FileSpace,
    timeout: Duration,
    /// For each member, the runs that have missed the page cache and have not been read.
    missed: Vec<Vec<Run>>,
    total_bytes: u64,
    fetched_bytes: u64,
}

impl<'a> Reads<'a> {
    /// Each read may take `timeout`.
    pub fn new(space: &'a FileSpace, timeout: Duration) -> Self {
        let missed = vec![Vec::new(); space.members.len()];
        Self { space, timeout, missed, total_bytes: 0, fetched_bytes: 0 }
    }

    /// Reads `runs`, or leaves them for later. Bytes that no file has read as zeros.
    ///
    /// # Safety
    /// Each run's memory must be writable until this is finished or dropped.
    pub unsafe fn add(&mut self, runs: &[Run]) -> Result<()> {
        let space = self.space;
        // SAFETY: the caller's promise.
        space.by_member(runs, |member, runs| unsafe {
            space.members[member].copy_cached(runs, &mut self.missed[member])
        })?;
        self.total_bytes += runs.iter().map(|run| run.bytes).sum::<u64>();
        if self.missed.iter().map(Vec::len).sum::<usize>() >= MOST_MISSES {
            self.read_missed()?;
        }
        Ok(())
    }

    fn read_missed(&mut self) -> Result<()> {
        let mut members = Vec::new();
        for (files, missed) in self.space.members.iter().zip(&mut self.missed) {
            let missed = mem::take(missed);
            self.fetched_bytes += missed.iter().map(|run| run.bytes).sum::<u64>();
            // SAFETY: the caller of `add` keeps the runs' memory writable.
            members.push((files, unsafe { Fetch::plan(files, &missed) }.into_iter()));
        }
        let ((sender, results), mut in_flight) = (crossbeam_channel::unbounded(), 0);
        loop {
            members.retain(|(_, fetches)| fetches.len() > 0);
            if in_flight < DEPTH && !members.is_empty() {
                // The members take turns, so that all of a stripe's disks are busy.
                for (files, fetches) in &mut members {
                    let fetch = fetches.next().expect("the member has one left");
                    spawn(files, &sender, |files| read(files, fetch));
                    in_flight += 1;
                }
                continue;
            }
            if in_flight == 0 {
                return Ok(());
            }
            let (fetch, bounce) = receive(&results, self.timeout)?;
            in_flight -= 1;
            // SAFETY: the read has succeeded, and the caller of `add` keeps the runs' memory writable.
            unsafe { fetch.deliver(&bounce) };
            wait::check_interrupt()?;
        }
    }

    /// Waits for all of the reads.
    pub fn finish(mut self) -> Result<Served> {
        if self.missed.iter().any(|missed| !missed.is_empty()) {
            self.read_missed()?;
        }
        Ok(Served { cached: self.total_bytes - self.fetched_bytes, fetched: self.fetched_bytes })
    }
}

/// Copies of runs, for the pool to write.
#[derive(Default)]
struct Batch {
    buffer: Vec<u8>,
    /// Each run's address counts from the start of the buffer.
    runs: Vec<Run>,
}

impl Batch {
    /// Writes the runs in order, by stores if `may_store`, and by calls where they are not cached.
    fn write(&mut self, files: &Arc<FileSet>, may_store: bool) -> Result<()> {
        for run in &mut self.runs {
            run.address += self.buffer.as_ptr() as u64;
        }
        // SAFETY: the runs are in the buffer.
        let calls = unsafe { WriteCall::plan(files, &self.runs) }?;
        for call in calls.iter().filter(|call| !files.is_cached(call.addresses.clone())) {
            files.read_partial_pages_ahead(call.file, &call.addresses);
        }
        let mut stores = Stores::new(files);
        for WriteCall { file, addresses, segments } in calls {
            let runs = Segment::runs_from(addresses.start, segments.iter().copied());
            // SAFETY: the segments are in the buffer.
            if may_store && unsafe { stores.store(&runs) }? == runs.len() {
                continue;
            }
            piece(Action::Write { durable: false }, file, addresses.clone(), segments)
                .run(files, false)
                .map_err(|error| files.cannot("write to", file, addresses.start, error))?;
        }
        self.runs.clear();
        self.buffer.clear();
        stores.finish()
    }
}

/// The writes of one call to one set. They arrive in order. The caller stores runs itself until one is not
/// cached. From then on the pool writes one batch while the caller fills the next.
struct MemberWrites<'a> {
    files: &'a Arc<FileSet>,
    timeout: Duration,
    may_store: bool,
    /// Whether the pool has been given any run.
    uses_pool: bool,
    stores: Option<Stores>,
    filling: Batch,
    /// Gives back the batch that the pool has, if it has one.
    in_flight: Option<Receiver<Result<Batch>>>,
}

impl MemberWrites<'_> {
    /// A frozen file system would hold up the caller's first store for good. Setting a file's times, which
    /// stores need anyway, finds that out on the pool.
    fn begin_stores(&self, first: &Run) -> Result<Stores> {
        let files = self.files;
        if let Some((number, _)) = files.descriptors.layout.pieces(first.range()).next()
            && let file = files.descriptors.open(number)?
            && !file.is_in_memory()
            && !file.is_touched()
        {
            let touch = move |files: &_| {
                // Outside a write of ours, another thread would take the new times for someone else's.
                let _write = Stores::new(files);
                file.touch();
                Ok(())
            };
            run_within(files, self.timeout, touch)
                .map_err(|error| files.cannot("write to", number, first.offset, error))?;
        }
        Ok(Stores::new(files))
    }

    /// # Safety
    /// Each run's memory must be readable.
    unsafe fn add(&mut self, mut runs: &[Run]) -> Result<()> {
        if let Some(first) = runs.first().filter(|_| !self.uses_pool) {
            let stores = match &mut self.stores {
                Some(stores) => stores,
                None => self.stores.insert(self.begin_stores(first)?),
            };
            // SAFETY: the caller's promise.
            runs = &runs[unsafe { stores.store(runs) }?..];
        }
        for run in runs {
            self.uses_pool = true;
            let Range { mut start, end } = run.range();
            while start < end {
                let Batch { buffer, runs } = &mut self.filling;
                let part = run.part(start..end.min(start + (BATCH_BYTES - buffer.len()) as u64));
                runs.push(Run { address: buffer.len() as u64, ..part });
                // SAFETY: the caller's promise.
                buffer.extend(unsafe {
                    slice::from_raw_parts(part.address as *const u8, part.bytes as usize)
                });
                start += part.bytes;
                if buffer.len() == BATCH_BYTES || runs.len() == BATCH_RUNS {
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
        let (mut batch, may_store) = (mem::replace(&mut self.filling, empty), self.may_store);
        let (sender, result) = crossbeam_channel::bounded(1);
        // The batch counts as a write from now on, in case the caller gives up before it has begun.
        let serial = self.files.health.write_batches.begin();
        spawn(self.files, &sender, move |files| {
            let written = batch.write(files, may_store);
            files.health.write_batches.end(serial);
            written.map(|()| batch)
        });
        self.in_flight = Some(result);
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        if !self.filling.runs.is_empty() {
            self.submit()?;
        }
        self.wait()?;
        self.stores.map_or(Ok(()), Stores::finish)
    }
}

/// The writes of one call.
pub struct Writes<'a> {
    space: &'a FileSpace,
    members: Vec<MemberWrites<'a>>,
}

impl<'a> Writes<'a> {
    /// Begins once all earlier writes have ended. Each batch may take `timeout`. Unless it `may_store`, every
    /// run takes a write call, which dirties no more than its own blocks.
    pub fn new(space: &'a FileSpace, timeout: Duration, may_store: bool) -> Result<Self> {
        let mut members = Vec::new();
        for files in &space.members {
            files.wait_for_writes(timeout)?;
            members.push(MemberWrites {
                files,
                timeout,
                may_store,
                // On a network file system, any store may wait for the server.
                uses_pool: !(may_store && files.is_local()),
                stores: None,
                filling: Batch::default(),
                in_flight: None,
            });
        }
        Ok(Self { space, members })
    }

    /// Writes `runs`, or copies them to be written later.
    ///
    /// # Safety
    /// Each run's memory must be readable.
    pub unsafe fn add(&mut self, runs: &[Run]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.space.by_member(runs, |member, runs| unsafe { self.members[member].add(runs) })
    }

    /// Waits for all of the writes.
    pub fn finish(self) -> Result<()> {
        self.members.into_iter().try_for_each(MemberWrites::finish)
    }
}

/// Moves the writes to `files` so far to stable storage. A sync that takes over `timeout` is left behind.
pub fn flush(files: &Arc<FileSet>, timeout: Duration) -> Result<()> {
    if !files.is_writable() {
        return Ok(());
    }
    files.wait_for_writes(timeout)?;
    run_within(files, timeout, |files| files.sync())
        .map_err(|error| error.context(format!("cannot flush {}", files.name())))
}
