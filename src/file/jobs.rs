//! One session's jobs in flight: on its io_uring, or on the set's pool of threads.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::{Disk, Engine, FileSet, Tag, job::Job, pool::Pool, uring::Uring};
use crate::{Result, log::log};

pub struct Jobs {
    pool: Arc<Pool>,
    /// Whether the next job should try to make `uring`.
    wants_uring: bool,
    uring: Option<Uring>,
    sender: Sender<(Tag, Result<()>)>,
    results: Receiver<(Tag, Result<()>)>,
    /// Called when a thread of the pool has a result for `collect`.
    wake: fn(),
}

impl Jobs {
    pub fn new(files: &FileSet, wake: fn()) -> Self {
        let (sender, results) = unbounded();
        Self {
            pool: files.pool.clone(),
            wants_uring: files.uses_uring,
            uring: None,
            sender,
            results,
            wake,
        }
    }

    /// Starts `job`, and returns the engine that has it.
    pub fn start(&mut self, job: Job) -> Engine {
        if std::mem::take(&mut self.wants_uring) {
            let warn = |error: &_| log!(WARN, "a controller thread falls back to pread: {error}");
            self.uring = Uring::new().inspect_err(warn).ok();
        }
        if let Some(uring) = &mut self.uring {
            uring.start(job);
            return Engine::IoUring;
        }
        self.run_blocking(job.piece.tag, move || job.finish());
        Engine::Pread
    }

    /// Runs `task` on the pool. Whatever it holds is dropped before its result can be collected.
    pub fn run_blocking(&self, tag: Tag, task: impl FnOnce() -> Result<()> + Send + 'static) {
        let (sender, wake) = (self.sender.clone(), self.wake);
        self.pool.run(move || {
            // A session that has gone wants no result.
            let _ = sender.send((tag, task()));
            wake();
        });
    }

    /// Pushes the jobs along, and adds the results of those that have finished to `done`.
    pub fn collect(&mut self, done: &mut Vec<(Tag, Result<()>)>) {
        if let Some(uring) = &mut self.uring {
            let mut unsynced = Vec::new();
            uring.collect(done, &mut unsynced);
            for job in unsynced {
                self.run_blocking(job.piece.tag, move || job.finish());
            }
        }
        done.extend(self.results.try_iter());
    }

    pub fn disk(&self) -> Disk {
        self.uring.as_ref().map(Uring::disk).unwrap_or_default()
    }
}
