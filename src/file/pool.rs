//! Blocking I/O on as many threads as there are jobs, so that the disk sees the queue's depth.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::job::Job;
use crate::nvme::{
    soft::{
        store::{Tag, block_file_size_signal},
        threads,
    },
    spec::Status,
};

/// These threads wait for the disk rather than compute, so the CPU count is no limit for them.
const MOST_THREADS: usize = 256;

/// Where a job's result goes.
pub type Reply = Sender<(Tag, Status)>;

/// The threads end when this is dropped.
pub struct Pool {
    jobs: Sender<(Job, Reply)>,
    waiting: Receiver<(Job, Reply)>,
    unfinished: Arc<AtomicUsize>,
    threads: AtomicUsize,
}

impl Pool {
    pub fn new() -> Self {
        let (jobs, waiting) = unbounded();
        Self { jobs, waiting, unfinished: Arc::default(), threads: AtomicUsize::new(0) }
    }

    /// Returns the status if there is no thread to be had, and the job ran here.
    pub fn start(&self, job: Job, reply: &Reply) -> Option<Status> {
        let wanted = (self.unfinished.fetch_add(1, Relaxed) + 1).min(MOST_THREADS);
        let grow = |threads| (threads < wanted).then_some(threads + 1);
        if self.threads.fetch_update(Relaxed, Relaxed, grow).is_ok() && !self.spawn() {
            self.threads.fetch_sub(1, Relaxed);
            self.unfinished.fetch_sub(1, Relaxed);
            return Some(job.finish());
        }
        self.jobs.send((job, reply.clone())).expect("the pool holds a receiver");
        None
    }

    fn spawn(&self) -> bool {
        let (waiting, unfinished) = (self.waiting.clone(), self.unfinished.clone());
        let serve = move || {
            block_file_size_signal();
            for (job, reply) in waiting {
                let result = (job.tag, job.finish());
                unfinished.fetch_sub(1, Relaxed);
                // A worker that has gone wants no result.
                let _ = reply.send(result);
                threads::Pool::get().wake();
            }
        };
        thread::Builder::new().name("nvm-file".into()).stack_size(128 << 10).spawn(serve).is_ok()
    }
}
