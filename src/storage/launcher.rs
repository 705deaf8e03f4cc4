//! GPU queues for kernels on a caller's streams: launched now, and checked later.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use super::Drive;
use crate::{
    Result,
    dma::Guard,
    error,
    gpu::{Device, GpuQueues, Idle, Launch, QueueOptions, Session, StreamHandle, Watch, sys},
};

/// A sleep would add much to a wait that is shorter than this.
const SPIN: Duration = Duration::from_millis(20);

/// Is asked now and then during a long wait whether to give up.
pub type Interrupted<'a> = &'a mut dyn FnMut() -> bool;

/// Queues, and the kernels that have used them since the last check.
pub struct Launcher {
    queues: GpuQueues,
    drive: Drive,
    session: Option<Session>,
    /// Kernels that may be running, each after the one before, and the memory that they name.
    pending: VecDeque<(Box<dyn Launch>, Guard)>,
}

impl Launcher {
    /// Makes queues. Where the drive has few, it leaves half of those that are free for others.
    pub fn open(device: &Arc<dyn Device>, drive: &Drive, options: &QueueOptions) -> Result<Self> {
        let free = drive.namespace().controllers().map(|one| one.free_queue_pairs()).min();
        let share = (free.unwrap_or(0) / 2).max(1);
        let scarce = (share < drive.transport().useful_queues()).then_some(share);
        let options = QueueOptions { queues: options.queues.or(scarce), ..options.clone() };
        let queues = GpuQueues::open(device, drive.namespace(), &options)?;
        Ok(Self { queues, drive: drive.clone(), session: None, pending: VecDeque::new() })
    }

    /// The queues.
    pub fn queues(&self) -> &GpuQueues {
        &self.queues
    }

    /// Readies the queues for kernels on `stream`, and returns what they take as an `nvm::Drive`.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    pub unsafe fn begin(&mut self, stream: StreamHandle) -> Result<sys::nvm_drive> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.device().check_stream(stream) }?;
        if self.session.is_some() {
            // A software controller that has dozed off since the last kernel wakes at this.
            for transport in self.drive.namespace().controllers().map(|one| one.transport()) {
                transport.begin_io().and_then(|()| transport.end_io())?;
            }
        } else {
            self.session = Some(self.queues.begin()?);
        }
        Ok(self.queues.descriptor())
    }

    /// Makes later work on `stream` wait for the kernels so far, and lets go of those that have ended.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    pub(super) unsafe fn order(&mut self, stream: StreamHandle) -> Result<()> {
        while let Some((first, _)) = self.pending.front_mut()
            && first.poll()?.is_some()
        {
            self.pending.pop_front();
        }
        // SAFETY: the caller's promise.
        self.pending.back_mut().map_or(Ok(()), |(last, _)| unsafe { last.precede(stream) })
    }

    /// Keeps `memory` until `launch` has ended. It must not end before those noted earlier.
    pub(super) fn note(&mut self, launch: Box<dyn Launch>, memory: Guard) {
        self.pending.push_back((launch, memory));
    }

    /// Checks the kernels that a caller has put on `stream` since [`Launcher::begin`].
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    pub unsafe fn end(&mut self, stream: StreamHandle, interrupted: Interrupted<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let last = unsafe { self.queues.device().mark(stream) };
        self.settle(last, interrupted)
    }

    /// Waits for the noted kernels. It is an error if any of their requests failed.
    pub(super) fn check(&mut self, interrupted: Interrupted<'_>) -> Result<()> {
        if self.session.is_none() {
            return Ok(());
        }
        let Some((last, _memory)) = self.pending.pop_back() else {
            return self.settle(Ok(Box::new(Idle)), interrupted);
        };
        self.settle(Ok(last), interrupted)
    }

    fn settle(
        &mut self,
        mut last: Result<Box<dyn Launch>>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let session = self.session.take().ok_or_else(|| error!(Usage, "no launch has begun"))?;
        let start = Instant::now();
        while start.elapsed() < SPIN
            && last.as_mut().is_ok_and(|last| matches!(last.poll(), Ok(None)))
        {
            thread::yield_now();
        }
        let abort = AtomicBool::new(false);
        let mut look = |_| abort.store(interrupted(), Relaxed);
        let watch = Watch { abort: Some(&abort), progress: Some(&mut look) };
        let result = self.queues.end(session, last, watch);
        self.pending.clear();
        result.map(drop)
    }
}

impl Drop for Launcher {
    /// No kernel may outlive its queues.
    fn drop(&mut self) {
        let _ = self.check(&mut || false);
    }
}
