//! One worker's jobs in flight: on its io_uring, or on a pool of threads.

use crossbeam_channel::{Receiver, unbounded};

use super::{
    Engine,
    job::Job,
    pool::{Pool, Reply},
    uring::Uring,
};
use crate::{
    log::log,
    nvme::{
        soft::store::{Disk, Tag},
        spec::Status,
    },
};

pub struct Jobs {
    /// Made on first use, and `Some(None)` if that failed or may not be.
    uring: Option<Option<Uring>>,
    pub reply: Reply,
    results: Receiver<(Tag, Status)>,
}

impl Jobs {
    pub fn new(may_use_uring: bool) -> Self {
        let (reply, results) = unbounded();
        Self { uring: (!may_use_uring).then_some(None), reply, results }
    }

    /// Returns the engine that has the job, and its status unless `collect` will.
    pub fn start(&mut self, job: Job, pool: &Pool) -> (Engine, Option<Status>) {
        let warn = |error: &_| log!(WARN, "a controller thread falls back to pread: {error}");
        match self.uring.get_or_insert_with(|| Uring::new().inspect_err(warn).ok()) {
            Some(uring) => {
                uring.start(job);
                (Engine::IoUring, None)
            }
            None => (Engine::Pread, pool.start(job, &self.reply)),
        }
    }

    pub fn collect(&mut self, pool: &Pool, done: &mut Vec<(Tag, Status)>) {
        if let Some(Some(uring)) = &mut self.uring {
            let mut unsynced = Vec::new();
            uring.collect(done, &mut unsynced);
            for job in unsynced {
                let tag = job.tag;
                done.extend(pool.start(job, &self.reply).map(|status| (tag, status)));
            }
        }
        done.extend(self.results.try_iter());
    }

    pub fn disk(&self) -> Disk {
        self.uring.iter().flatten().next().map(Uring::disk).unwrap_or_default()
    }
}
