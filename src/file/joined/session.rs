//! Takes each of one worker's commands to the file that has its blocks.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::store::Joined;
use crate::{
    Error, ErrorKind,
    file::{
        PageCache,
        job::{Job, part_of, zero},
        jobs::Jobs,
        medium::{Medium, failure_of},
        probe::page_bytes,
        residency::FaultCheck,
        sync::within,
    },
    nvme::{
        soft::{
            BusMap,
            store::{Action, Disk, Operation, Session, Store, Tag, block_file_size_signal},
            threads,
            walk::Segment,
        },
        spec::Status,
    },
};

/// A command's share of one file.
struct Piece {
    action: Action,
    file: usize,
    /// On the drive.
    bytes: Range<u64>,
    segments: Vec<Segment>,
    map: Arc<BusMap>,
}

/// A command that has not ended. Its pieces run one after another.
struct Running {
    /// The file of the piece in flight, unless that waits for a descriptor.
    current: Option<(usize, Action, Arc<Medium>)>,
    /// The next is at the back.
    rest: Vec<Piece>,
}

struct JoinedSession {
    store: Arc<Joined>,
    jobs: Jobs,
    running: HashMap<Tag, Running>,
    /// Commands that wait until fewer files are in use.
    waiting: VecDeque<Tag>,
    finished: Vec<(Tag, Status)>,
    faults: FaultCheck,
}

impl JoinedSession {
    /// Copies `bytes` of one file from the mapping, if they are cached. Returns whether it did.
    fn read_mapped(
        &self,
        number: usize,
        bytes: &Range<u64>,
        to: impl Iterator<Item = Segment>,
    ) -> bool {
        let (store, page) = (&*self.store, page_bytes() as u64);
        let last_page = (store.layout.files[number].end() - 1) / page * page;
        // Only a call can tell that a truncation has ended the file inside its last page.
        let map = (bytes.end <= last_page).then(|| store.cached(number, bytes)).flatten();
        self.faults.after_copy(&store.residency);
        // SAFETY: the operation's map keeps the segments allocated.
        map.is_some_and(|map| unsafe { map.copy_before(last_page, bytes.start, to) })
    }

    /// Starts the command's next piece. Returns its status if it has ended.
    fn advance(&mut self, tag: Tag, mut running: Running) -> Option<Status> {
        let store = &*self.store;
        while let Some(next) = running.rest.last() {
            let (file, action) = (&store.layout.files[next.file], next.action);
            let medium = match store.descriptors.open(next.file, file, store.writable) {
                Ok(Some(medium)) => medium,
                Ok(None) => {
                    self.waiting.push_back(tag);
                    break;
                }
                Err(error) => {
                    *store.cause.lock() = Some(error);
                    return Some(failure_of(action));
                }
            };
            let Piece { file: number, bytes, segments, map, .. } = running.rest.pop()?;
            let offset = file.offset_of(bytes.start);
            let operation = Operation { tag, action, offset, length: 0, segments: &[], map: &map };
            let mut job = Job::new(&medium, &operation, segments);
            let is_read = action == Action::Read;
            let mut status = match is_read {
                // Where `mincore` cannot say, only a read finds out whether they are cached.
                true if !store.has_mincore[number] => job.read_cached(medium.backing.file()),
                false if job.suits_mapping() => {
                    store.cached(number, &bytes).and_then(|map| job.write_mapped(map, bytes.start))
                }
                _ => None,
            };
            if status.is_none() {
                let keeps = match store.page_cache {
                    PageCache::Auto if is_read => store.residency.admits(bytes.start),
                    policy => policy != PageCache::Bypass || !is_read,
                };
                job.direct =
                    !keeps && store.direct_alignment.is_some_and(|unit| job.is_aligned(unit));
                status = self.jobs.start(job, &store.pool).1;
            }
            running.current = Some((number, action, medium));
            let Some(status) = status else { break };
            if !running.end_piece(store, status) {
                return Some(status);
            }
        }
        if running.current.is_none() && running.rest.is_empty() {
            return Some(Status::SUCCESS);
        }
        self.running.insert(tag, running);
        None
    }

    fn flush(&self, tag: Tag) -> Option<Status> {
        let (store, reply) = (self.store.clone(), self.jobs.reply.clone());
        let sync = move || {
            block_file_size_signal();
            let status = store.sync_files();
            // The files must be free by the time that the caller goes on.
            drop(store);
            let _ = reply.send((tag, status));
            threads::Pool::get().wake();
        };
        thread::Builder::new()
            .name("nvm-file".into())
            .spawn(sync)
            .err()
            .map(|_| self.store.sync_files())
    }
}

impl Running {
    /// Returns whether the command goes on.
    fn end_piece(&mut self, store: &Joined, status: Status) -> bool {
        if let Some((number, action, medium)) = self.current.take() {
            // Only now, or a sync that began during the write would take the mark for its own.
            if action != Action::Read {
                store.unsynced.lock().insert(number);
            }
            if !status.is_success() {
                store.explain(&medium, status);
            }
        }
        status.is_success()
    }
}

impl Session for JoinedSession {
    fn prefetch(&self, offset: u64, length: u64) {
        self.store.mapped.iter().for_each(|map| map.prefetch(offset, length));
    }

    fn start(&mut self, operation: &Operation<'_>) -> Option<Status> {
        let Operation { tag, action, offset, length, segments, map } = *operation;
        match action {
            Action::Flush => return self.flush(tag),
            // Whoever asks has seen the write's completion, which releases this.
            Action::Write { .. } => self.store.written.store(true, Relaxed),
            Action::Read => {}
        }
        let (mut rest, mut done) = (Vec::new(), 0);
        for (file, bytes) in self.store.layout.pieces(offset..offset + length) {
            let own = bytes.start - offset..bytes.end - offset;
            if action == Action::Read {
                zero(operation, done..own.start);
            }
            done = own.end;
            if action != Action::Read
                || !self.read_mapped(file, &bytes, part_of(segments, own.clone()))
            {
                let (segments, map) = (part_of(segments, own).collect(), map.clone());
                rest.push(Piece { action, file, bytes, segments, map });
            }
        }
        if action == Action::Read {
            zero(operation, done..length);
        }
        rest.reverse();
        self.advance(tag, Running { current: None, rest })
    }

    fn collect(&mut self, done: &mut Vec<(Tag, Status)>) {
        self.jobs.collect(&self.store.pool, &mut self.finished);
        while let Some((tag, status)) = self.finished.pop() {
            let running = self.running.remove(&tag);
            let goes_on =
                running.and_then(|mut it| it.end_piece(&self.store, status).then_some(it));
            let status = goes_on.map_or(Some(status), |running| self.advance(tag, running));
            done.extend(status.map(|status| (tag, status)));
        }
        while let Some(tag) = self.waiting.pop_front() {
            let (others, running) = (self.waiting.len(), self.running.remove(&tag));
            let status = self.advance(tag, running.expect("a waiting command has not ended"));
            done.extend(status.map(|status| (tag, status)));
            if self.waiting.len() > others {
                break;
            }
        }
    }

    fn disk(&self) -> Disk {
        self.jobs.disk()
    }
}

impl Store for Joined {
    fn session(self: Arc<Self>) -> Box<dyn Session> {
        let (jobs, (running, waiting, finished, faults)) =
            (Jobs::new(self.direct_alignment.is_some()), Default::default());
        Box::new(JoinedSession { store: self, jobs, running, waiting, finished, faults })
    }

    fn sync(self: Arc<Self>, timeout: Duration) -> bool {
        within(timeout, self, |store| store.sync_files().is_success())
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        matches!(kind, ErrorKind::Command(_) | ErrorKind::Controller)
            .then(|| self.cause.lock().clone())?
    }

    fn engine(&self) -> String {
        "joined files".into()
    }
}
