//! File I/O that may take several system calls, whichever engine makes them.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd, sync::Arc};

use super::{Mapped, medium::Medium};
use crate::nvme::{
    soft::{
        BusMap,
        store::{Action, Operation, Tag},
        walk::Segment,
    },
    spec::{PAGE, Status},
};

const LEAST_MAPPED_WRITE: usize = 32 << 10;

/// These `bytes` of `segments`.
pub fn part_of(segments: &[Segment], bytes: Range<u64>) -> impl Iterator<Item = Segment> {
    let (mut skip, mut left) = (bytes.start as usize, (bytes.end - bytes.start) as usize);
    segments.iter().filter_map(move |segment| {
        let before = skip.min(segment.length);
        let length = left.min(segment.length - before);
        (skip, left) = (skip - before, left - length);
        (length > 0).then(|| Segment { start: segment.start.wrapping_add(before), length })
    })
}

/// Zeroes these `bytes` of a read, which no file has.
pub fn zero(operation: &Operation<'_>, bytes: Range<u64>) {
    for segment in part_of(if bytes.is_empty() { &[] } else { operation.segments }, bytes) {
        // SAFETY: it is inside a segment, which `operation.map` keeps allocated.
        unsafe { segment.start.write_bytes(0, segment.length) };
    }
}

/// What is left of a command. A durable write becomes a flush once its data has been written.
pub struct Job {
    pub tag: Tag,
    pub action: Action,
    pub offset: u64,
    pub segments: Vec<Segment>,
    /// Whether to go round the page cache.
    pub direct: bool,
    /// All that the next call may move, if an interceptor has cut it short.
    short: Option<Segment>,
    /// Keeps the file locked, even if the I/O outlives the drive.
    medium: Arc<Medium>,
    /// Keeps the segments allocated, even if the I/O outlives a reset.
    _map: Arc<BusMap>,
}

impl Job {
    /// `segments` are the part of the operation's that lies inside the file.
    pub fn new(medium: &Arc<Medium>, operation: &Operation<'_>, segments: Vec<Segment>) -> Self {
        let Operation { tag, action, offset, map, .. } = *operation;
        let (medium, _map) = (medium.clone(), map.clone());
        Self { tag, action, offset, segments, direct: false, short: None, medium, _map }
    }

    /// Whether it suits `O_DIRECT`, which needs multiples of `alignment`.
    pub fn is_aligned(&self, alignment: u64) -> bool {
        // A direct write beside a cached part of the same page can leave the cache stale.
        let unit = alignment.max(if self.action == Action::Read { 1 } else { PAGE });
        let aligned = |it: &Segment| (it.start as usize | it.length).is_multiple_of(unit as usize);
        self.offset.is_multiple_of(unit) && self.segments.iter().all(aligned)
    }

    /// Reads what the page cache has, without waiting. Returns the status if that was everything.
    pub fn read_cached(&mut self, file: &File) -> Option<Status> {
        self.prepare().or_else(|| match self.call(file, libc::RWF_NOWAIT) {
            Ok(moved @ 1..) => self.advance(Ok(moved)),
            _ => None,
        })
    }

    /// Whether it is a write that is quicker as a copy into cached pages. Calls to one file wait for each
    /// other, and copies do not. But a copy dirties a whole folio, and each clean one costs a fault.
    pub fn suits_mapping(&self) -> bool {
        let bytes: usize = self.segments.iter().map(|segment| segment.length).sum();
        self.action == (Action::Write { durable: false }) && bytes >= LEAST_MAPPED_WRITE
    }

    /// Copies it to `offset` of `map`. Returns its status, or nothing if a call must write it after all,
    /// and say why the copy failed.
    pub fn write_mapped(&self, map: &Mapped, offset: u64) -> Option<Status> {
        self.medium.backing.touch();
        // SAFETY: `_map` keeps the segments allocated.
        let is_stored = unsafe { map.store(offset, &self.segments) };
        is_stored.then(|| self.medium.check_writable(None).err().unwrap_or(Status::SUCCESS))
    }

    /// The descriptor for the next call.
    pub fn file(&self) -> &File {
        let backing = &self.medium.backing;
        backing.direct().ok().filter(|_| self.direct).unwrap_or(backing.file())
    }

    /// The next call's segments, as the kernel takes them.
    pub fn iovecs(&self) -> (*const libc::iovec, u32) {
        let segments = self.short.as_ref().map_or(&self.segments[..], std::slice::from_ref);
        (segments.as_ptr().cast(), segments.len() as u32)
    }

    /// Comes before each read or write call. Returns the command's status if there is to be none.
    pub fn prepare(&mut self) -> Option<Status> {
        loop {
            if self.action != Action::Read
                && let Err(status) = self.medium.check_writable(None)
            {
                return Some(status);
            }
            match self.medium.allowance(self.action) {
                Ok(most) => {
                    let first = self.segments[0];
                    self.short = (most < first.length).then_some(Segment { length: most, ..first });
                    return None;
                }
                Err(error) => {
                    if let Some(status) = self.advance(Err(error)) {
                        return Some(status);
                    }
                }
            }
        }
    }

    /// Makes one read or write call, with these `RWF_` flags.
    pub fn call(&self, file: &File, flags: i32) -> io::Result<usize> {
        let (fd, (iovecs, count), offset) = (file.as_raw_fd(), self.iovecs(), self.offset as i64);
        let call = if self.action == Action::Read { libc::preadv2 } else { libc::pwritev2 };
        // SAFETY: a `Segment` is laid out as an `iovec`, and `_map` keeps each one's memory allocated.
        let result = unsafe { call(fd, iovecs, count as i32, offset, flags) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// Takes a call's result. Returns the command's status, or nothing if another call is needed.
    pub fn advance(&mut self, result: io::Result<usize>) -> Option<Status> {
        // What is left may be misaligned, and a refusal may have been of the alignment.
        let was_direct = std::mem::take(&mut self.direct);
        let mut moved = match result {
            Ok(0) => {
                return Some(self.medium.fail(self.action, io::ErrorKind::UnexpectedEof.into()));
            }
            Ok(moved) => moved,
            Err(error) => match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN) => return None,
                Some(libc::EINVAL | libc::EFAULT) if was_direct => return None,
                _ => return Some(self.medium.fail(self.action, error)),
            },
        };
        self.offset += moved as u64;
        self.segments.retain_mut(|segment| {
            let part = moved.min(segment.length);
            moved -= part;
            *segment =
                Segment { start: segment.start.wrapping_add(part), length: segment.length - part };
            segment.length > 0
        });
        let checked = match self.action {
            Action::Read => self.medium.check_readable(),
            _ => self.medium.check_writable(Some(self.offset)),
        };
        if checked.is_err() || !self.segments.is_empty() {
            return checked.err();
        }
        // `RWF_DSYNC` would be quicker, but its errors cannot be told from a refused write's, and
        // they may be the only news that other writes were lost.
        if self.action == (Action::Write { durable: true }) {
            self.action = Action::Flush;
            return None;
        }
        Some(Status::SUCCESS)
    }

    /// Runs to the end with blocking calls.
    pub fn finish(mut self) -> Status {
        while self.action != Action::Flush {
            if let Some(status) = self.prepare().or_else(|| self.advance(self.call(self.file(), 0)))
            {
                return status;
            }
        }
        self.medium.sync().err().unwrap_or(Status::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::Backing;

    fn job(action: Action) -> Job {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(4096).unwrap();
        let medium = Arc::new(Medium::new(Arc::new(Backing::open(file.path(), false).unwrap())));
        let segment = |start: usize| Segment { start: start as *mut u8, length: 100 };
        let (tag, segments) = (Tag { queue: 1, cid: 1 }, vec![segment(1000), segment(5000)]);
        let _map = Arc::default();
        Job { tag, action, offset: 512, segments, direct: true, short: None, medium, _map }
    }

    #[test]
    fn short_and_interrupted_calls_continue_where_they_stopped() {
        let mut job = job(Action::Read);
        assert_eq!(job.advance(Err(io::Error::from_raw_os_error(libc::EINTR))), None);
        assert_eq!(job.advance(Ok(130)), None);
        assert_eq!(job.offset, 642);
        assert_eq!(job.segments, [Segment { start: 5030 as *mut u8, length: 70 }]);
        assert_eq!(job.advance(Ok(70)), Some(Status::SUCCESS));
    }

    #[test]
    fn failures_become_statuses() {
        let error = |number| Err(io::Error::from_raw_os_error(number));
        let write = Action::Write { durable: false };
        assert_eq!(job(Action::Read).advance(Ok(0)), Some(Status::READ_ERROR));
        assert_eq!(job(write).advance(error(libc::ENOSPC)), Some(Status::CAPACITY_EXCEEDED));
        assert_eq!(job(write).advance(error(libc::EIO)), Some(Status::WRITE_FAULT));
        let mut refused = job(Action::Read);
        assert_eq!(refused.advance(error(libc::EINVAL)), None, "O_DIRECT gets a buffered retry");
        assert_eq!(refused.advance(error(libc::EINVAL)), Some(Status::READ_ERROR));
    }
}
