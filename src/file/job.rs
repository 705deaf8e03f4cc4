//! File I/O that may take several system calls, whichever engine makes them.

use std::{
    any::Any,
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Action, FileSet, OpenFile, Segment, Tag, health};
use crate::{Error, ErrorKind, Result, system::page_bytes};

/// A request's share of one file.
pub struct Piece {
    pub tag: Tag,
    pub action: Action,
    /// The file's number in its set.
    pub file: usize,
    /// The set's addresses.
    pub bytes: Range<u64>,
    pub segments: Vec<Segment>,
    /// Keeps the segments allocated, even if the I/O outlives its caller.
    pub _owner: Arc<dyn Any + Send + Sync>,
}

impl Piece {
    /// Whether the piece can be served although its file could not be opened, for this `cause`.
    pub fn needs_no_descriptor(&self, cause: &Error) -> bool {
        self.action == Action::Read && cause.kind() == ErrorKind::Invalid
    }

    /// Reads a file that has lost its name, through the mapping. It may wait for the disk.
    pub fn read_unnamed(self, files: &FileSet, cause: Error) -> Result<()> {
        // SAFETY: the piece keeps its segments allocated.
        let is_read = unsafe {
            files.copy_mapped(self.file, self.bytes.start, self.segments.iter().copied())
        };
        if is_read { Ok(()) } else { Err(cause) }
    }

    /// Runs to the end with blocking calls. `direct` asks to go round the page cache.
    pub fn run(self, files: &Arc<FileSet>, direct: bool) -> Result<()> {
        match files.descriptors.open(self.file) {
            Ok(file) => {
                let mut job = Job::new(files, file, self);
                job.set_direct(direct);
                job.finish()
            }
            Err(cause) if self.needs_no_descriptor(&cause) => self.read_unnamed(files, cause),
            Err(cause) => Err(cause),
        }
    }
}

/// What is left of a piece. A durable write becomes a flush once its data has been written.
pub struct Job {
    pub piece: Piece,
    /// Where the next call starts, in the file.
    pub offset: u64,
    direct: bool,
    /// All that the next call may move, if an interceptor has cut it short.
    short: Option<Segment>,
    /// The serial number of a write.
    write: Option<u64>,
    file: Arc<OpenFile>,
    /// Keeps the files locked, even if the I/O outlives the drive.
    files: Arc<FileSet>,
}

impl Job {
    pub fn new(files: &Arc<FileSet>, file: Arc<OpenFile>, piece: Piece) -> Self {
        files.health.calls_in_flight.fetch_add(1, Relaxed);
        Self {
            offset: files.descriptors.layout.files[piece.file].offset_of(piece.bytes.start),
            direct: false,
            short: None,
            write: (piece.action != Action::Read).then(|| files.health.write_jobs.begin()),
            piece,
            file,
            files: files.clone(),
        }
    }

    /// Has the job go round the page cache, if that is `wanted` and `O_DIRECT` allows it.
    pub fn set_direct(&mut self, wanted: bool) {
        self.direct =
            wanted && self.files.direct_alignment.is_some_and(|unit| self.is_aligned(unit));
    }

    pub fn is_direct(&self) -> bool {
        self.direct
    }

    fn is_aligned(&self, mut unit: u64) -> bool {
        if self.piece.action != Action::Read {
            // A direct write beside a cached part of the same page can leave the cache stale.
            unit = unit.max(page_bytes());
        }
        let aligned = |it: &Segment| (it.start as usize | it.length).is_multiple_of(unit as usize);
        self.offset.is_multiple_of(unit) && self.piece.segments.iter().all(aligned)
    }

    /// Reads what the page cache has, without waiting. Returns the result if that was everything.
    pub fn read_cached(&mut self) -> Option<Result<()>> {
        self.prepare().or_else(|| match self.call(libc::RWF_NOWAIT) {
            Ok(moved @ 1..) => self.advance(Ok(moved)),
            _ => None,
        })
    }

    fn in_file(&self, error: Error) -> Error {
        self.files.in_file(&self.file, error)
    }

    /// The descriptor for the next call.
    pub fn descriptor(&self) -> &File {
        self.file.direct().ok().filter(|_| self.direct).unwrap_or(self.file.file())
    }

    /// The next call's segments, as the kernel takes them.
    pub fn iovecs(&self) -> (*const libc::iovec, u32) {
        let segments = self.short.as_ref().map_or(&self.piece.segments[..], std::slice::from_ref);
        (segments.as_ptr().cast(), segments.len() as u32)
    }

    /// Comes before each read or write call. Returns the job's result if there is to be none.
    pub fn prepare(&mut self) -> Option<Result<()>> {
        loop {
            if self.piece.action != Action::Read
                && let Err(error) = self.files.health.check_writable(&self.file, None)
            {
                return Some(Err(self.in_file(error)));
            }
            match self.files.health.allowance(self.piece.action) {
                Ok(most) => {
                    let first = self.piece.segments[0];
                    self.short = (most < first.length).then_some(Segment { length: most, ..first });
                    return None;
                }
                Err(error) => {
                    if let Some(result) = self.advance(Err(error)) {
                        return Some(result);
                    }
                }
            }
        }
    }

    /// Makes one read or write call, with these `RWF_` flags.
    fn call(&self, flags: i32) -> io::Result<usize> {
        let (descriptor, (iovecs, count)) = (self.descriptor().as_raw_fd(), self.iovecs());
        let call = if self.piece.action == Action::Read { libc::preadv2 } else { libc::pwritev2 };
        // SAFETY: a `Segment` is laid out as an `iovec`, and the piece keeps each one's memory allocated.
        let result = unsafe { call(descriptor, iovecs, count as i32, self.offset as i64, flags) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// Takes a call's result. Returns the job's, or nothing if another call is needed.
    pub fn advance(&mut self, result: io::Result<usize>) -> Option<Result<()>> {
        // What is left may be misaligned, and a refusal may have been of the alignment.
        let was_direct = std::mem::take(&mut self.direct);
        let action = self.piece.action;
        let fail = |error| Some(Err(self.in_file(health::explain(&self.file, action, error))));
        let mut moved = match result {
            Ok(0) => return fail(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => moved,
            Err(error) => match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN) => return None,
                Some(libc::EINVAL | libc::EFAULT) if was_direct => return None,
                _ => return fail(error),
            },
        };
        self.offset += moved as u64;
        self.piece.segments.retain_mut(|segment| {
            let part = moved.min(segment.length);
            moved -= part;
            *segment =
                Segment { start: segment.start.wrapping_add(part), length: segment.length - part };
            segment.length > 0
        });
        let checked = if action == Action::Read {
            self.files.health.check_readable()
        } else {
            self.files.health.mark_unsynced(self.piece.file);
            self.files.health.check_writable(&self.file, Some(self.offset))
        };
        if let Err(error) = checked {
            return Some(Err(self.in_file(error)));
        }
        if !self.piece.segments.is_empty() {
            return None;
        }
        // `RWF_DSYNC` would be quicker, but its errors cannot be told from a refused write's, and
        // they may be the only news that other writes were lost.
        if action == (Action::Write { durable: true }) {
            self.piece.action = Action::Flush;
            return None;
        }
        Some(Ok(()))
    }

    /// Runs to the end with blocking calls.
    pub fn finish(mut self) -> Result<()> {
        while self.piece.action != Action::Flush {
            if let Some(result) = self.prepare().or_else(|| self.advance(self.call(0))) {
                return result;
            }
        }
        self.files.sync()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(serial) = self.write {
            self.files.health.write_jobs.end(serial);
        }
        self.files.health.calls_in_flight.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::{Engine, FileOptions, PageCache};

    fn job(action: Action) -> Job {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(4096).unwrap();
        let options =
            FileOptions { writable: false, engine: Engine::Pread, page_cache: PageCache::Auto };
        let files = FileSet::open(file.path(), options).unwrap();
        let segment = |start: usize| Segment { start: start as *mut u8, length: 100 };
        let segments = vec![segment(1000), segment(5000)];
        let piece = Piece {
            tag: Tag::default(),
            action,
            file: 0,
            bytes: 512..712,
            segments,
            _owner: Arc::new(()),
        };
        let mut job = Job::new(&files, files.descriptors.open(0).unwrap(), piece);
        job.direct = true;
        job
    }

    fn error(number: i32) -> io::Result<usize> {
        Err(io::Error::from_raw_os_error(number))
    }

    #[test]
    fn short_and_interrupted_calls_continue_where_they_stopped() {
        let mut job = job(Action::Read);
        assert!(job.advance(error(libc::EINTR)).is_none());
        assert!(job.advance(Ok(130)).is_none());
        assert_eq!(job.offset, 642);
        assert_eq!(job.piece.segments, [Segment { start: 5030 as *mut u8, length: 70 }]);
        job.advance(Ok(70)).unwrap().unwrap();
    }

    #[test]
    fn failures_keep_their_cause() {
        let errno = |result: Option<Result<()>>| result.unwrap().unwrap_err().raw_os_error();
        assert_eq!(errno(job(Action::Read).advance(Ok(0))), None);
        let mut write = job(Action::Write { durable: false });
        assert_eq!(errno(write.advance(error(libc::ENOSPC))), Some(libc::ENOSPC));
        let mut refused = job(Action::Read);
        assert!(refused.advance(error(libc::EINVAL)).is_none(), "O_DIRECT gets a buffered retry");
        assert_eq!(errno(refused.advance(error(libc::EINVAL))), Some(libc::EINVAL));
    }
}
