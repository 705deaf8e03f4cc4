//! Chooses the engine for each of one worker's commands.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    Engine, FileStore, Mapped, PageCache,
    job::{Job, part_of, zero},
    jobs::Jobs,
    probe::is_hit,
    residency::{FaultCheck, Presence},
    sync::within,
};
use crate::{
    Error, ErrorKind, error,
    nvme::{
        soft::store::{Action, Disk, Operation, Session, Store, Tag},
        spec::Status,
    },
};

pub struct FileSession {
    store: Arc<FileStore>,
    jobs: Jobs,
    faults: FaultCheck,
}

impl FileSession {
    pub fn new(store: Arc<FileStore>) -> Self {
        Self { jobs: Jobs::new(store.direct), store, faults: FaultCheck::default() }
    }

    /// Returns false if the mapping has failed. Another engine then finds out whether these bytes
    /// can still be read.
    fn read_mapped(&self, operation: &Operation<'_>, length: u64) -> bool {
        let Some(map) = &self.store.mapped else { return false };
        let mut at = operation.offset;
        for segment in part_of(operation.segments, 0..length) {
            // SAFETY: `operation.map` keeps the segment allocated.
            unsafe { map.copy(at, segment.start, segment.length) };
            at += segment.length as u64;
        }
        self.store.residency.iter().for_each(|residency| self.faults.after_copy(residency));
        self.store.note(Engine::Mmap);
        map.confirm(at)
    }

    fn read(&mut self, operation: &Operation<'_>, length: u64) -> Option<Status> {
        if let Err(status) = self.store.medium.check_readable() {
            return Some(status);
        }
        zero(operation, length..operation.length);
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
        let mut status = None;
        let mut read = || {
            status = job.read_cached(file);
            status.is_some()
        };
        match self.store.residency.as_ref().filter(|_| tell) {
            Some(residency) => residency.note(operation.offset, is_hit(read)),
            None => _ = read(),
        }
        if status.is_some() {
            self.store.note(Engine::Pread);
            self.store.note_buffered(job.action);
            return status;
        }
        // The miss has started a read into the page cache, which this job joins.
        self.queue(job)
    }

    /// Returns the status if the job was a large write, and its pages were cached.
    fn write_mapped(&self, job: &Job, length: u64) -> Option<Status> {
        let FileStore { mapped, residency, probe, page_cache, .. } = &*self.store;
        let is_worth = |map: &&Mapped| {
            *page_cache != PageCache::Bypass && job.suits_mapping() && map.is_intact()
        };
        let (map, residency) = mapped.as_ref().filter(is_worth).zip(residency.as_ref())?;
        let is_cached =
            matches!(residency.classify(probe, map, job.offset, length), Presence::Cached);
        is_cached.then(|| job.write_mapped(map, job.offset))?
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
        job.direct &= self.store.direct && job.is_aligned(self.store.direct_alignment);
        if !job.direct {
            self.store.note_buffered(job.action);
        }
        let (engine, status) = self.jobs.start(job, &self.store.pool);
        self.store.note(engine);
        status
    }

    fn job(&self, operation: &Operation<'_>, length: u64) -> Job {
        Job::new(&self.store.medium, operation, part_of(operation.segments, 0..length).collect())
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
                if let Some(status) = self.write_mapped(&job, length) {
                    self.store.note_buffered(job.action);
                    return Some(status);
                }
                // Beside a mapping, writes go through the page cache, which keeps the two coherent.
                job.direct = self.store.engine == Engine::IoUring;
                self.queue(job)
            }
            // Some read-only file systems refuse to sync.
            Action::Flush if !self.store.backing.is_writable() => Some(Status::SUCCESS),
            Action::Flush => self.store.pool.start(self.job(operation, 0), &self.jobs.reply),
        }
    }

    fn collect(&mut self, done: &mut Vec<(Tag, Status)>) {
        self.jobs.collect(&self.store.pool, done);
    }

    fn disk(&self) -> Disk {
        self.jobs.disk()
    }
}

impl Store for FileStore {
    fn session(self: Arc<Self>) -> Box<dyn Session> {
        Box::new(FileSession::new(self))
    }

    fn sync(self: Arc<Self>, timeout: Duration) -> bool {
        within(timeout, self.medium.clone(), |medium| medium.sync().is_ok())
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
