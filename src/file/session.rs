//! One thread's requests on a file set: each is cut into a piece for each file, and given an engine.

use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::{
    Action, Disk, Engine, FileSet, OpenFile, Request, Segment, Tag,
    job::{Job, Piece},
    jobs::Jobs,
    layout::Span,
    probe::is_hit,
    request::part_of,
    residency::Presence,
    stores::Stores,
};
use crate::{Error, Result};

const COPIES_PER_FAULT_CHECK: u32 = 256;

/// A request that has not ended. Its pieces run one after another.
struct Running {
    action: Action,
    /// The pieces that have not begun, each with what is known of its pages.
    pieces: VecDeque<(Piece, Presence)>,
}

/// Serves requests without ever waiting for the disk.
pub struct Session {
    files: Arc<FileSet>,
    jobs: Jobs,
    running: HashMap<Tag, Running>,
    /// Requests that wait until fewer files are in use.
    waiting: VecDeque<Tag>,
    /// The results of pieces. It is empty between calls, and kept for its memory.
    finished: Vec<(Tag, Result<()>)>,
    /// The stores since the last `collect`, which checks their files once for all, and their requests.
    stores: Option<Stores>,
    stored: Vec<Tag>,
    copies: u32,
}

/// Zeroes these `bytes` of `segments`, which no file has.
///
/// # Safety
/// The segments must be writable.
unsafe fn zero(segments: &[Segment], bytes: Range<u64>) {
    if bytes.is_empty() {
        return;
    }
    for segment in part_of(segments, bytes) {
        // SAFETY: the caller's promise.
        unsafe { segment.start.write_bytes(0, segment.length) };
    }
}

impl Session {
    /// Another thread calls `wake` when `collect` has something to do.
    pub fn new(files: Arc<FileSet>, wake: fn()) -> Self {
        Self {
            jobs: Jobs::new(&files, wake),
            files,
            running: HashMap::new(),
            waiting: VecDeque::new(),
            finished: Vec::new(),
            stores: None,
            stored: Vec::new(),
            copies: 0,
        }
    }

    /// Says that a read at `offset` comes soon.
    pub fn prefetch(&self, offset: u64, length: u64) {
        if let Some(mapping) = self.files.mapping() {
            mapping.prefetch(offset, length);
        }
    }

    /// Starts `request`. Returns its result, or nothing if `collect` will. Bytes that no file has read as
    /// zeros, and what is written to them is dropped.
    ///
    /// # Safety
    /// The request's segments must be memory that its owner keeps allocated, and that nothing borrows.
    pub unsafe fn start<Owner: Any + Send + Sync>(
        &mut self,
        request: &Request<Owner>,
    ) -> Option<Result<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.start_in(request, None) }
    }

    /// Starts `request` as [`Session::start`] does. With a `file`, the request's offset is an address of the
    /// set, and all of its bytes are in that file.
    ///
    /// # Safety
    /// As for [`Session::start`].
    #[inline]
    pub(super) unsafe fn start_in<Owner: Any + Send + Sync>(
        &mut self,
        request: &Request<Owner>,
        file: Option<usize>,
    ) -> Option<Result<()>> {
        let Request { tag, action, offset, length, segments, owner } = *request;
        let (files, mut pieces) = (&self.files, VecDeque::new());
        if action == Action::Flush {
            let files = files.clone();
            self.jobs.run_blocking(tag, move || files.sync());
            self.running.insert(tag, Running { action, pieces });
            return None;
        }
        let is_read = action == Action::Read;
        if is_read && let Err(error) = files.health.check_readable() {
            return Some(Err(error));
        }
        let may_store =
            action == Action::Write { durable: false } && files.mapping_for_stores().is_some();
        let (mut done, mut has_stored) = (0, false);
        let mut given = file.map(|file| Span { file, addresses: offset..offset + length, offset });
        let mut found =
            file.is_none().then(|| files.descriptors.layout.spans(offset..offset + length));
        while let Some(span) = given.take().or_else(|| found.as_mut()?.next()) {
            let (file, bytes, first) = (span.file, span.addresses, span.offset - offset);
            let own = first..first + (bytes.end - bytes.start);
            let gap = std::mem::replace(&mut done, own.end)..own.start;
            let mut presence = Presence::Hidden;
            if is_read {
                // SAFETY: the caller's promise.
                unsafe { zero(segments, gap) };
                presence = files.presence(file, &bytes);
            }
            if presence == Presence::Cached {
                self.copies = (self.copies + 1) % COPIES_PER_FAULT_CHECK;
                if self.copies == 0 {
                    files.residency.check_for_faults();
                }
                // SAFETY: the caller's promise.
                if unsafe { files.copy_mapped(file, bytes.start, part_of(segments, own.clone())) } {
                    continue;
                }
            }
            if may_store {
                let runs = Segment::runs_from(bytes.start, part_of(segments, own.clone()));
                let stores = self.stores.get_or_insert_with(|| Stores::new(files));
                // SAFETY: the caller's promise.
                match unsafe { stores.store(&runs) } {
                    Ok(stored) if stored == runs.len() => {
                        has_stored = true;
                        continue;
                    }
                    Ok(_) => files.read_partial_pages_ahead(file, &bytes),
                    Err(error) => return Some(Err(error)),
                }
            }
            let segments = part_of(segments, own).collect();
            pieces.push_back((
                Piece { tag, action, file, bytes, segments, _owner: owner.clone() },
                presence,
            ));
        }
        if is_read {
            // SAFETY: the caller's promise.
            unsafe { zero(segments, done..length) };
        }
        drop(found);
        if has_stored {
            // `collect` checks the stores' files, and then starts any other pieces.
            self.stored.push(tag);
            self.running.insert(tag, Running { action, pieces });
            return None;
        }
        if pieces.is_empty() {
            return Some(Ok(()));
        }
        self.advance(tag, Running { action, pieces })
    }

    /// Starts the request's next piece. Returns the request's result if it has ended.
    fn advance(&mut self, tag: Tag, mut running: Running) -> Option<Result<()>> {
        loop {
            let Some((piece, presence)) = running.pieces.pop_front() else { return Some(Ok(())) };
            let result = match self.files.descriptors.try_open(piece.file) {
                Ok(Some(file)) if piece.action == Action::Read => self.read(file, piece, presence),
                Ok(Some(file)) => self.write(file, piece),
                Ok(None) => {
                    running.pieces.push_front((piece, presence));
                    self.waiting.push_back(tag);
                    None
                }
                Err(cause) => self.without_descriptor(piece, cause),
            };
            match result {
                Some(Ok(())) => {}
                Some(Err(error)) => return Some(Err(error)),
                None => break,
            }
        }
        self.running.insert(tag, running);
        None
    }

    fn without_descriptor(&self, piece: Piece, cause: Error) -> Option<Result<()>> {
        if !piece.needs_no_descriptor(&cause) {
            return Some(Err(cause));
        }
        let files = self.files.clone();
        self.jobs.run_blocking(piece.tag, move || piece.read_unnamed(&files, cause));
        None
    }

    fn read(
        &mut self,
        file: Arc<OpenFile>,
        piece: Piece,
        presence: Presence,
    ) -> Option<Result<()>> {
        let (files, bytes) = (&self.files, piece.bytes.clone());
        let mut job = Job::new(files, file, piece);
        let result = match presence {
            // The mapping has failed. A call finds out whether these bytes can still be read.
            Presence::Cached => None,
            Presence::Missing if files.uses_uring => {
                job.set_direct(
                    files.options.engine == Engine::IoUring || !files.policy.admits_miss(&bytes),
                );
                None
            }
            Presence::Missing | Presence::Hidden => job.read_cached(),
            Presence::Unknown => {
                let mut result = None;
                let read = || {
                    result = job.read_cached();
                    result.is_some()
                };
                files.residency.note(bytes.start, is_hit(read));
                result
            }
        };
        if result.is_some() {
            files.note(Engine::Pread);
            files.usage().note_buffered(Action::Read);
        } else {
            // A miss of `read_cached` has started a read into the page cache, which the job joins.
            self.queue(job);
        }
        result
    }

    fn write(&mut self, file: Arc<OpenFile>, piece: Piece) -> Option<Result<()>> {
        let mut job = Job::new(&self.files, file, piece);
        // Beside a mapping, writes go through the page cache, which keeps the two coherent.
        job.set_direct(self.files.options.engine == Engine::IoUring);
        self.queue(job);
        None
    }

    fn queue(&mut self, job: Job) {
        if !job.is_direct() {
            self.files.usage().note_buffered(job.piece.action);
        }
        self.files.note(self.jobs.start(job));
    }

    /// Pushes started requests along, and gives `report` each that has ended.
    pub fn collect(&mut self, mut report: impl FnMut(Tag, Action, Result<()>)) {
        let mut resume = |session: &mut Self, tag, result: Result<()>| {
            let running = session.running.remove(&tag).expect("the request has not ended");
            let action = running.action;
            let ended = if result.is_ok() { session.advance(tag, running) } else { Some(result) };
            if let Some(result) = ended {
                report(tag, action, result);
            }
        };
        if let Some(stores) = self.stores.take() {
            let result = stores.finish();
            self.finished.extend(self.stored.drain(..).map(|tag| (tag, result.clone())));
        }
        self.jobs.collect(&mut self.finished);
        while let Some((tag, result)) = self.finished.pop() {
            resume(self, tag, result);
        }
        while let Some(tag) = self.waiting.pop_front() {
            let others = self.waiting.len();
            resume(self, tag, Ok(()));
            if self.waiting.len() > others {
                break;
            }
        }
    }

    /// What the last `collect` saw of a disk.
    pub fn disk(&self) -> Disk {
        self.jobs.disk()
    }
}
