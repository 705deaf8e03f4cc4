//! Asynchronous I/O through one io_uring.

use std::{
    collections::VecDeque,
    io, mem,
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use io_uring::{IoUring, opcode, squeue, types};
use nix::sys::resource::{UsageWho, getrusage};

use super::{Action, Disk, Tag, job::Job};
use crate::{Result, system::block_file_size_signal};

const ENTRIES: u32 = 1024;

/// A ring that reads and writes. Syncs are left to the pool.
pub struct Uring {
    /// Present until this is dropped.
    ring: Option<IoUring>,
    /// The jobs in the kernel, by their entries' user data.
    running: Vec<Option<Job>>,
    free: Vec<usize>,
    waiting: VecDeque<Job>,
    /// One job at a time is timed: its index in `running`, and its start.
    timed: Option<(usize, Instant)>,
    latency: Duration,
    /// Whether the last `collect` found more jobs running than finished.
    has_backlog: bool,
    blocked: Duration,
}

impl Uring {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: Some(IoUring::new(ENTRIES)?),
            running: (0..ENTRIES).map(|_| None).collect(),
            free: (0..ENTRIES as usize).rev().collect(),
            waiting: VecDeque::new(),
            timed: None,
            latency: Duration::ZERO,
            has_backlog: false,
            blocked: Duration::ZERO,
        })
    }

    /// Queues a job. It reaches the kernel with the next `collect`.
    pub fn start(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn disk(&self) -> Disk {
        Disk { latency: self.has_backlog.then_some(self.latency), blocked: self.blocked }
    }

    /// Adds results to `done`, and to `unsynced` the durable writes that now need their sync.
    pub fn collect(&mut self, done: &mut Vec<(Tag, Result<()>)>, unsynced: &mut Vec<Job>) {
        let Some(ring) = &mut self.ring else { return };
        let free_before = self.free.len();
        for completion in ring.completion() {
            let index = completion.user_data() as usize;
            let mut job = self.running[index].take().expect("each entry has its job");
            self.free.push(index);
            if let Some((_, start)) = self.timed.take_if(|(timed, _)| *timed == index) {
                self.latency = start.elapsed();
            }
            let result = usize::try_from(completion.result())
                .map_err(|_| io::Error::from_raw_os_error(-completion.result()));
            match job.advance(result) {
                Some(result) => done.push((job.piece.tag, result)),
                None if job.piece.action == Action::Flush => unsynced.push(job),
                None => self.waiting.push_front(job),
            }
        }
        self.has_backlog = self.running.len() - self.free.len() > self.free.len() - free_before;
        let mut submission = ring.submission();
        while !submission.is_full()
            && let Some(&index) = self.free.last()
            && let Some(mut job) = self.waiting.pop_front()
        {
            if let Some(result) = job.prepare() {
                done.push((job.piece.tag, result));
                continue;
            }
            self.free.pop();
            self.timed.get_or_insert_with(|| (index, Instant::now()));
            let job = self.running[index].insert(job);
            // SAFETY: the job, with its iovecs and their memory, stays in `running` until its
            // completion arrives, even if this is dropped first.
            unsafe { submission.push(&entry(job).user_data(index as u64)) }
                .expect("the queue is not full");
        }
        let unsubmitted = !submission.is_empty();
        drop(submission);
        self.blocked = Duration::ZERO;
        if unsubmitted {
            let (start, before) = (Instant::now(), sleeps());
            // Entries that the kernel cannot take now stay queued, for the next call.
            let _ = ring.submit();
            if sleeps() != before {
                self.blocked = start.elapsed();
            }
        }
    }
}

/// How often this thread has gone to sleep.
fn sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |used| used.voluntary_context_switches())
}

fn entry(job: &Job) -> squeue::Entry {
    let (fd, (iovecs, count)) = (types::Fd(job.descriptor().as_raw_fd()), job.iovecs());
    if job.piece.action == Action::Read {
        return opcode::Readv::new(fd, iovecs, count).offset(job.offset).build();
    }
    opcode::Writev::new(fd, iovecs, count).offset(job.offset).build()
}

/// Drops each job once the kernel is done with it.
fn outlast(mut ring: IoUring, mut running: Vec<Option<Job>>) {
    block_file_size_signal();
    while running.iter().any(Option::is_some) {
        if ring.submit_and_wait(1).is_err() {
            thread::sleep(Duration::from_millis(100));
        }
        ring.completion().for_each(|completion| running[completion.user_data() as usize] = None);
    }
}

impl Drop for Uring {
    /// Closing a ring does not wait for its I/O. So a thread keeps the memory that is still named, and
    /// the file's lock, until that has ended. If there is no thread to be had, they are kept for good.
    fn drop(&mut self) {
        if let Some(ring) = self.ring.take().filter(|_| self.free.len() < self.running.len()) {
            let running = mem::ManuallyDrop::new(mem::take(&mut self.running));
            let wait = move || outlast(ring, mem::ManuallyDrop::into_inner(running));
            let _ = thread::Builder::new().name("nvm-file".into()).spawn(wait);
        }
    }
}
