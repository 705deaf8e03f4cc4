//! What stands behind each public object: a value that can be closed, and that a fork does not take
//! along. A child has none of our threads, none of the memory that a drive writes, and no working
//! CUDA.

use std::{
    mem::{self, ManuallyDrop},
    process,
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{Result, error, wait};

/// A value that only the process that made it may use, close or drop.
pub struct Handle<T> {
    value: Mutex<Option<Arc<T>>>,
    process: u32,
    /// The message after `close`.
    closed: &'static str,
}

impl<T> Handle<T> {
    pub fn new(value: T, closed: &'static str) -> Self {
        Self::of_shared(Arc::new(value), closed)
    }

    pub fn of_shared(value: Arc<T>, closed: &'static str) -> Self {
        Self { value: Mutex::new(Some(value)), process: process::id(), closed }
    }

    /// The value for a forked child, which may only read what never changes in it. There is none if it is
    /// closed, or if another thread held the lock during the fork.
    pub fn inherited(&self) -> Option<ManuallyDrop<Arc<T>>> {
        self.value.try_lock()?.clone().map(ManuallyDrop::new)
    }

    /// Comes before the lock, which another thread may have held during the fork.
    fn check_process(&self) -> Result<()> {
        if self.process == process::id() {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "cannot use a drive after fork: process {} opened it", self.process
        )
        .with_help("open it again in the child, or start the child with spawn or exec"))
    }

    /// The value, which lives for as long as the result does even if it is closed meanwhile.
    pub fn get(&self) -> Result<Arc<T>> {
        self.get_if_open()?.ok_or_else(|| error!(Usage, "{}", self.closed))
    }

    /// The value, or `None` if it has been closed.
    pub fn get_if_open(&self) -> Result<Option<Arc<T>>> {
        self.check_process().map(|()| self.value.lock().clone())
    }

    /// Lets `swap` put another value in its place, if no call is using it. Returns whether it did. Calls
    /// wait meanwhile, so no hook may interrupt it.
    pub fn replace(&self, swap: impl FnOnce(&mut Option<Arc<T>>) -> Result<()>) -> Result<bool> {
        self.get()?;
        let mut value = self.value.lock();
        if value.as_ref().is_none_or(|value| Arc::strong_count(value) > 1) {
            return Ok(false);
        }
        wait::uninterrupted(|| swap(&mut value)).map(|()| true)
    }

    /// Takes the value and lets `finish` end its work. Closing again does nothing.
    pub fn close(&self, finish: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        self.check_process()?;
        let value = self.value.lock().take();
        value.map_or(Ok(()), |value| finish(&value))
    }
}

impl<T> Drop for Handle<T> {
    /// A child would stop its parent's drive, or wait for threads that it does not have.
    fn drop(&mut self) {
        if self.process != process::id() {
            mem::forget(self.value.get_mut().take());
        }
    }
}
