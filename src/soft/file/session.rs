//! Chooses the engine for each of one worker's commands.

use std::{
    cell::Cell,
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use crossbeam_channel::{Receiver, unbounded};
use nix::sys::resource::{UsageWho, getrusage};

use super::{
    Engine, FileStore, PageCache, job::Job, pool::Reply, residency::Presence, uring::Uring,
};
use crate::{
    Error, ErrorKind, error,
    log::log,
    soft::{
        store::{Action, Operation, Session, Store, Tag},
        walk::Segment,
    },
    spec::{PAGE, Status},
};

/// Mapped reads between two checks of whether any had to wait for the disk.
const READS_PER_FAULT_CHECK: u32 = 256;

pub struct FileSession {
    store: Arc<FileStore>,
    /// Made on first use, and `Some(None)` if that failed.
    uring: Option<Option<Uring>>,
    reply: Reply,
    results: Receiver<(Tag, Status)>,
    mapped_reads: Cell<u32>,
    major_faults: Cell<i64>,
}

/// The first `length` bytes of `segments`.
fn clipped(segments: &[Segment], length: u64) -> impl Iterator<Item = Segment> {
    let mut left = length as usize;
    segments.iter().map_while(move |segment| {
        let length = left.min(segment.length);
        left -= length;
        (length > 0).then_some(Segment { length, ..*segment })
    })
}

/// Zeroes all but the first `length` bytes of a read.
fn zero_tail(operation: &Operation<'_>, length: u64) {
    let mut skip = length as usize;
    for segment in operation.segments {
        let part = skip.min(segment.length);
        skip -= part;
        // SAFETY: it is inside the segment, which `operation.map` keeps allocated.
        unsafe { segment.start.add(part).write_bytes(0, segment.length - part) };
    }
}

impl FileSession {
    pub fn new(store: Arc<FileStore>) -> Self {
        let (reply, results) = unbounded();
        let (mapped_reads, major_faults) = Default::default();
        Self { store, uring: None, reply, results, mapped_reads, major_faults }
    }

    /// Returns false if the mapping has failed. Another engine then finds out whether these bytes
    /// can still be read.
    fn read_mapped(&self, operation: &Operation<'_>, length: u64) -> bool {
        let Some(map) = &self.store.mapped else { return false };
        let mut at = operation.offset;
        for segment in clipped(operation.segments, length) {
            // SAFETY: `operation.map` keeps the segment allocated.
            unsafe { map.copy(at, segment.start, segment.length) };
            at += segment.length as u64;
        }
        self.mapped_reads.set((self.mapped_reads.get() + 1) % READS_PER_FAULT_CHECK);
        if self.mapped_reads.get() == 0 {
            let faults =
                getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |used| used.major_page_faults());
            if self.major_faults.replace(faults) != faults {
                self.store.residency.iter().for_each(|residency| residency.forget());
            }
        }
        self.store.note(Engine::Mmap);
        map.confirm(at)
    }

    /// Reads what the page cache has, without waiting. Returns the status if that was everything.
    fn read_cached(&self, job: &mut Job, file: &File) -> Option<Status> {
        if let Some(status) = job.prepare() {
            return Some(status);
        }
        match job.call(file, libc::RWF_NOWAIT) {
            Ok(moved @ 1..) => job.advance(Ok(moved)),
            _ => None,
        }
    }

    fn read(&mut self, operation: &Operation<'_>, length: u64) -> Option<Status> {
        if let Err(status) = self.store.medium.check_readable() {
            return Some(status);
        }
        if length < operation.length {
            zero_tail(operation, length);
        }
        let map = self.store.mapped.as_ref().filter(|map| map.is_intact());
        let presence = match (map, &self.store.residency) {
            (Some(map), Some(residency)) => {
                residency.classify(&self.store.probe, map, operation.offset, length)
            }
            (Some(_), None) => Presence::Cached,
            (None, _) => Presence::Missing,
        };
        let file = match presence {
            Presence::Cached if self.read_mapped(operation, length) => {
                return Some(Status::SUCCESS);
            }
            Presence::Cached => None,
            Presence::Missing if self.store.direct => {
                let mut job = self.job(operation, length);
                job.direct = !self.wants_cached(operation.offset);
                return self.queue(job);
            }
            Presence::Missing | Presence::Hidden => Some((self.store.backing.file(), false)),
            Presence::Unknown(file) => Some((file, true)),
        };
        let mut job = self.job(operation, length);
        let Some((file, tell)) = file else {
            job.direct = true;
            return self.queue(job);
        };
        let status = self.read_cached(&mut job, file);
        if let Some(residency) = self.store.residency.as_ref().filter(|_| tell) {
            residency.note(operation.offset, status.is_some());
        }
        if status.is_some() {
            self.store.note(Engine::Pread);
            return status;
        }
        // The miss has started a read into the page cache, which this job joins.
        self.queue(job)
    }

    /// Whether a miss at `offset` should be read into the page cache.
    fn wants_cached(&self, offset: u64) -> bool {
        match (self.store.page_cache, &self.store.residency) {
            (PageCache::Fill, Some(_)) => true,
            (PageCache::Auto, Some(residency)) => residency.admits(offset),
            _ => false,
        }
    }

    fn queue(&mut self, mut job: Job) -> Option<Status> {
        // A direct write beside a cached part of the same page can leave the cache stale.
        let least = if job.action == Action::Read { 1 } else { PAGE };
        let unit = self.store.direct_alignment.max(least) as usize;
        let aligned =
            |segment: &Segment| (segment.start as usize | segment.length).is_multiple_of(unit);
        job.direct &= job.offset.is_multiple_of(unit as u64) && job.segments.iter().all(aligned);
        job.direct &= self.store.direct;
        let warn = |error: &_| log!(WARN, "a controller thread falls back to pread: {error}");
        if self.store.direct
            && let Some(uring) =
                self.uring.get_or_insert_with(|| Uring::new().inspect_err(warn).ok())
        {
            self.store.note(Engine::IoUring);
            uring.start(job);
            return None;
        }
        self.store.note(Engine::Pread);
        self.store.pool.start(job, &self.reply)
    }

    fn job(&self, operation: &Operation<'_>, length: u64) -> Job {
        Job::new(&self.store.medium, operation, clipped(operation.segments, length).collect())
    }
}

impl Session for FileSession {
    fn prefetch(&self, offset: u64, length: u64) {
        if let Some(map) = &self.store.mapped {
            map.prefetch(offset, length);
        }
    }

    fn start(&mut self, operation: &Operation<'_>) -> Option<Status> {
        // The last block may reach past the end of the file, which must not grow.
        let length = operation.length.min(self.store.backing.bytes() - operation.offset);
        match operation.action {
            Action::Read => self.read(operation, length),
            Action::Write { .. } => {
                // Whoever asks has seen the write's completion, which releases this.
                self.store.medium.written.store(true, Relaxed);
                let mut job = self.job(operation, length);
                // Beside a mapping, writes go through the page cache, which keeps the two coherent.
                job.direct = self.store.engine == Engine::IoUring;
                self.queue(job)
            }
            // Some read-only file systems refuse to sync.
            Action::Flush if !self.store.backing.is_writable() => Some(Status::SUCCESS),
            Action::Flush => self.store.pool.start(self.job(operation, 0), &self.reply),
        }
    }

    fn collect(&mut self, done: &mut Vec<(Tag, Status)>) {
        if let Some(Some(uring)) = &mut self.uring {
            let mut unsynced = Vec::new();
            uring.collect(done, &mut unsynced);
            for job in unsynced {
                let tag = job.tag;
                done.extend(self.store.pool.start(job, &self.reply).map(|status| (tag, status)));
            }
        }
        done.extend(self.results.try_iter());
    }

    fn disk_latency(&self) -> Option<Duration> {
        self.uring.as_ref()?.as_ref()?.latency()
    }
}

impl Store for FileStore {
    fn session(self: Arc<Self>) -> Box<dyn Session> {
        Box::new(FileSession::new(self))
    }

    fn sync(&self, timeout: Duration) -> bool {
        let (medium, (sender, result)) = (self.medium.clone(), crossbeam_channel::bounded(1));
        let sync = move || {
            let synced = medium.sync().is_ok();
            // The file must be free by the time that the caller goes on.
            drop(medium);
            sender.send(synced)
        };
        match thread::Builder::new().name("nvm-file".into()).spawn(sync) {
            Ok(_) => result.recv_timeout(timeout).unwrap_or(false),
            Err(_) => self.medium.sync().is_ok(),
        }
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        // Only jobs and syncs share the medium.
        let stuck = (Arc::strong_count(&self.medium) > 1).then(|| {
            error!(Timeout, "a call to the file system has not returned").with_help(
                "if it is only slow, raise the timeout. Until the call returns it may still use its \
                 buffer, the drive cannot be reset, and no other writer can open the file",
            )
        });
        match kind {
            ErrorKind::Command(status) => self.medium.cause(status),
            ErrorKind::Timeout => stuck,
            // A shutdown whose sync fails, or does not return, ends in a fatal status.
            ErrorKind::Controller => self.medium.loss().or(stuck),
            _ => None,
        }
    }

    fn engine(&self) -> String {
        let used =
            Engine::ALL.into_iter().filter(|&engine| self.used[engine as usize].load(Relaxed));
        let names: Vec<_> = used.map(|engine| engine.to_string()).collect();
        if names.is_empty() { self.engine.to_string() } else { names.join("+") }
    }
}
