//! Waiting: the one backoff, and the hook by which a caller interrupts a wait.

use std::{
    cell::RefCell,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::{Mutex, MutexGuard};

use crate::{Result, error};

/// How often a thread that is blocked asks whether it should stop.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(20);

/// How to pass the time between two polls: yield the CPU at first, then sleep for a fraction of the
/// time waited so far, which keeps the added latency in proportion.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// How long it only yields.
    pub spin: Duration,
    /// After that, a sleep is the time waited divided by this.
    pub divisor: u32,
    /// The longest sleep.
    pub longest: Duration,
}

impl Backoff {
    /// For waits whose latency counts.
    pub const SPIN: Self =
        Self { spin: Duration::from_millis(20), divisor: 128, longest: Duration::from_millis(5) };
    /// For all others.
    pub const SLEEP: Self = Self { spin: Duration::ZERO, divisor: 16, ..Self::SPIN };

    /// How long to sleep after `waited`, or `None` to yield.
    pub fn sleep_after(&self, waited: Duration) -> Option<Duration> {
        (waited >= self.spin).then(|| (waited / self.divisor).min(self.longest))
    }

    /// Yields or sleeps once.
    pub fn pause(&self, waited: Duration) {
        self.sleep_after(waited).map_or_else(thread::yield_now, thread::sleep);
    }

    /// Calls `poll` until it gives a value, or for `timeout`.
    pub fn poll<T>(&self, timeout: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        loop {
            // Taken before the poll, so that time spent descheduled is no timeout.
            let waited = start.elapsed();
            match poll() {
                None if waited <= timeout => self.pause(waited),
                found => return found,
            }
        }
    }

    /// Whether `is_done` came true within `timeout`.
    pub fn until(&self, timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        self.poll(timeout, || is_done().then_some(())).is_some()
    }
}

type Hook = Option<Rc<dyn Fn() -> bool>>;

thread_local! {
    static HOOK: RefCell<Hook> = const { RefCell::new(None) };
}

/// Puts the outer hook back, even after a panic.
struct Restore(Hook);

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = HOOK.try_with(|hook| hook.replace(self.0.take()));
    }
}

/// An exit handler may call in after the thread's storage has gone. It then has no hook.
fn with_hook<T>(new: Hook, work: impl FnOnce() -> T) -> T {
    let _restore = Restore(HOOK.try_with(|hook| hook.replace(new)).ok().flatten());
    work()
}

/// Runs `work`, and polls `is_interrupted` during each wait that this crate makes in it on this
/// thread. Once that returns true, the call stops its commands and fails with
/// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted). Closing an array is never interrupted, since
/// that would lose writes.
///
/// ```
/// let drive = nvm_gpu::Drive::open("emu:latency=20s")?;
/// let read = nvm_gpu::interruptible(|| true, || drive.read_at(&mut [0; 8], 0));
/// assert_eq!(read.unwrap_err().kind(), nvm_gpu::ErrorKind::Aborted);
/// # Ok::<(), nvm_gpu::Error>(())
/// ```
pub fn interruptible<T>(
    is_interrupted: impl Fn() -> bool + 'static,
    work: impl FnOnce() -> T,
) -> T {
    with_hook(Some(Rc::new(is_interrupted)), work)
}

/// Runs `work` to its end, whatever the caller's hook says.
pub fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    with_hook(None, work)
}

/// An error if the caller of [`interruptible`] wants this thread to stop.
pub fn check_interrupt() -> Result<()> {
    let hook = HOOK.try_with(|hook| hook.borrow().clone()).ok().flatten();
    if hook.is_some_and(|hook| hook()) { Err(error!(Aborted, "interrupted")) } else { Ok(()) }
}

/// Takes a lock that another thread may hold through a long wait.
pub fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    loop {
        if let Some(guard) = mutex.try_lock_for(INTERRUPT_INTERVAL) {
            return Ok(guard);
        }
        check_interrupt()?;
    }
}

/// Whether `is_done` came true within `timeout`. It is an error if the wait is interrupted.
pub fn until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> Result<bool> {
    let ended = Backoff::SLEEP.poll(timeout, || match is_done() {
        true => Some(Ok(())),
        false => check_interrupt().err().map(Err),
    });
    Ok(ended.transpose()?.is_some())
}

/// The next message of `channel`, or `None` if none came within `timeout` or its senders have gone. It is
/// an error if the wait is interrupted.
pub fn receive<T>(channel: &Receiver<T>, timeout: Duration) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        // Taken before the wait, so that time spent descheduled is no timeout.
        let is_late = start.elapsed() > timeout;
        match channel.recv_timeout(INTERRUPT_INTERVAL) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Timeout) if !is_late => check_interrupt()?,
            Err(_) => return Ok(None),
        }
    }
}
