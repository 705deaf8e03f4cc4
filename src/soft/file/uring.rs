//! Asynchronous I/O through one io_uring.

use std::{collections::VecDeque, io, os::fd::AsRawFd};

use io_uring::{IoUring, opcode, squeue, types};

use super::{Backing, job::Job};
use crate::{
    Error, Result,
    dma::{HostMemory, Length},
    error,
    soft::store::{Action, Tag},
    spec::{PAGE, Status},
};

const ENTRIES: u32 = 1024;

pub struct Uring {
    ring: IoUring,
    /// The jobs in the kernel, by their entries' user data.
    running: Vec<Option<Job>>,
    free: Vec<usize>,
    waiting: VecDeque<Job>,
}

impl Uring {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: IoUring::new(ENTRIES)?,
            running: (0..ENTRIES).map(|_| None).collect(),
            free: (0..ENTRIES as usize).rev().collect(),
            waiting: VecDeque::new(),
        })
    }

    /// Checks that io_uring and `O_DIRECT` are allowed here. Some file systems refuse `O_DIRECT`
    /// only when it is used.
    pub fn probe(backing: &Backing) -> Result<()> {
        let direct =
            backing.direct().map_err(|cause| error!(Os, "O_DIRECT is refused: {cause}"))?;
        let page = HostMemory::anonymous(Length(PAGE).padded(PAGE)?)?;
        // SAFETY: the page is ours and that large.
        if unsafe { libc::pread(direct.as_raw_fd(), page.pointer(0, PAGE).cast(), PAGE as _, 0) }
            < 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
        {
            return Err(error!(Unsupported, "its file system refuses O_DIRECT reads"));
        }
        let entered = IoUring::new(1).and_then(|ring| ring.submit());
        entered.map(drop).map_err(|cause| Error::os("io_uring is refused", cause))
    }

    /// Queues a job. It reaches the kernel with the next `collect`.
    pub fn start(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn collect(&mut self, backing: &Backing, done: &mut Vec<(Tag, Status)>) {
        for completion in self.ring.completion() {
            let index = completion.user_data() as usize;
            let mut job = self.running[index].take().expect("each entry has its job");
            self.free.push(index);
            let result = usize::try_from(completion.result())
                .map_err(|_| io::Error::from_raw_os_error(-completion.result()));
            match job.advance(result) {
                Some(status) => done.push((job.tag, status)),
                None => self.waiting.push_front(job),
            }
        }
        let mut submission = self.ring.submission();
        while !self.waiting.is_empty() && !submission.is_full() {
            let Some(index) = self.free.pop() else { break };
            let job =
                self.running[index].insert(self.waiting.pop_front().expect("it is not empty"));
            // SAFETY: the job, with its iovecs and their memory, stays in `running` until its
            // completion arrives, and is leaked if that never happens.
            unsafe { submission.push(&entry(job, backing).user_data(index as u64)) }
                .expect("the queue is not full");
        }
        let unsubmitted = !submission.is_empty();
        drop(submission);
        if unsubmitted {
            // Entries that the kernel cannot take now stay queued, for the next call.
            let _ = self.ring.submit();
        }
    }
}

fn entry(job: &Job, backing: &Backing) -> squeue::Entry {
    let file = backing.direct().ok().filter(|_| job.direct).unwrap_or(backing.file());
    let (fd, (iovecs, count)) = (types::Fd(file.as_raw_fd()), job.iovecs());
    match job.action {
        Action::Read => opcode::Readv::new(fd, iovecs, count).offset(job.offset).build(),
        Action::Write { .. } => {
            let write = opcode::Writev::new(fd, iovecs, count);
            write.offset(job.offset).rw_flags(job.write_flags()).build()
        }
        Action::Flush => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
    }
}

impl Drop for Uring {
    /// Closing a ring does not wait for its I/O, so memory that is still named must stay.
    fn drop(&mut self) {
        self.running.drain(..).flatten().for_each(std::mem::forget);
    }
}
