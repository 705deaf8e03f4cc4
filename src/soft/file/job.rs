//! File I/O that may take several system calls, whichever engine makes them.

use std::{fs::File, io, os::fd::AsRawFd, sync::Arc};

use crate::{
    soft::{
        BusMap,
        store::{Action, Tag},
        walk::Segment,
    },
    spec::Status,
};

/// What is left of a command.
pub struct Job {
    pub tag: Tag,
    pub action: Action,
    pub offset: u64,
    pub segments: Vec<Segment>,
    /// Whether to go round the page cache.
    pub direct: bool,
    /// Keeps the segments allocated, even if the I/O outlives a reset.
    pub _map: Arc<BusMap>,
}

impl Job {
    /// The segments as the kernel takes them.
    pub fn iovecs(&self) -> (*const libc::iovec, u32) {
        (self.segments.as_ptr().cast(), self.segments.len() as u32)
    }

    /// The `RWF_` flags of a write.
    pub fn write_flags(&self) -> i32 {
        if self.action == (Action::Write { durable: true }) { libc::RWF_DSYNC } else { 0 }
    }

    /// Makes one blocking call. `read_flags` are `RWF_` flags.
    pub fn call(&self, file: &File, read_flags: i32) -> io::Result<usize> {
        let (fd, (iovecs, count), offset) = (file.as_raw_fd(), self.iovecs(), self.offset as i64);
        // SAFETY: a `Segment` is laid out as an `iovec`, and `_map` keeps each one's memory allocated.
        let result = unsafe {
            match self.action {
                Action::Read => libc::preadv2(fd, iovecs, count as i32, offset, read_flags),
                Action::Write { .. } => {
                    libc::pwritev2(fd, iovecs, count as i32, offset, self.write_flags())
                }
                Action::Flush => libc::fdatasync(fd) as isize,
            }
        };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// Takes a call's result. Returns the command's status, or nothing if another call is needed.
    pub fn advance(&mut self, result: io::Result<usize>) -> Option<Status> {
        let failure =
            if self.action == Action::Read { Status::READ_ERROR } else { Status::WRITE_FAULT };
        // What is left may be misaligned, and a refusal may have been of the alignment.
        let was_direct = std::mem::take(&mut self.direct);
        let mut moved = match result.map_err(|error| error.raw_os_error()) {
            Ok(_) if self.action == Action::Flush => return Some(Status::SUCCESS),
            // The file has shrunk.
            Ok(0) => return Some(failure),
            Ok(moved) => moved,
            Err(Some(libc::EINTR | libc::EAGAIN)) => return None,
            Err(Some(libc::EINVAL | libc::EFAULT)) if was_direct => return None,
            Err(Some(libc::ENOSPC | libc::EDQUOT)) => return Some(Status::CAPACITY_EXCEEDED),
            Err(Some(libc::EROFS | libc::EPERM)) if self.action != Action::Read => {
                return Some(Status::WRITE_PROTECTED);
            }
            Err(_) => return Some(failure),
        };
        self.offset += moved as u64;
        self.segments.retain_mut(|segment| {
            let part = moved.min(segment.length);
            moved -= part;
            *segment =
                Segment { start: segment.start.wrapping_add(part), length: segment.length - part };
            segment.length > 0
        });
        self.segments.is_empty().then_some(Status::SUCCESS)
    }

    /// Runs to the end with blocking calls.
    pub fn finish(&mut self, file: &File) -> Status {
        loop {
            if let Some(status) = self.advance(self.call(file, 0)) {
                return status;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(action: Action) -> Job {
        let segment = |start: usize| Segment { start: start as *mut u8, length: 100 };
        let (tag, segments) = (Tag { queue: 1, id: 1 }, vec![segment(1000), segment(5000)]);
        Job { tag, action, offset: 512, segments, direct: true, _map: Arc::default() }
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
        assert_eq!(job(Action::Flush).advance(error(libc::EIO)), Some(Status::WRITE_FAULT));
        let mut refused = job(Action::Read);
        assert_eq!(refused.advance(error(libc::EINVAL)), None, "O_DIRECT gets a buffered retry");
        assert_eq!(refused.advance(error(libc::EINVAL)), Some(Status::READ_ERROR));
    }
}
