//! What a fork does not take along. The child has none of our threads, none of the memory that a
//! drive writes, and no working CUDA.

use std::{mem::ManuallyDrop, process};

use crate::{Result, error};

/// A value that only the process that made it may use or drop.
pub struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T> ProcessBound<T> {
    /// Binds `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: process::id() }
    }

    /// The value, or an error in a child of its process.
    pub fn get(&self) -> Result<&T> {
        if self.process == process::id() {
            return Ok(&self.value);
        }
        Err(error!(
            Unsupported,
            "cannot use a drive after fork: process {} opened it", self.process
        )
        .with_help("open it again in the child, or start the child with spawn or exec"))
    }

    /// As `get`.
    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.get()?;
        Ok(&mut self.value)
    }
}

impl<T> Drop for ProcessBound<T> {
    /// A child would stop its parent's drive, or wait for threads that it does not have.
    fn drop(&mut self) {
        if self.process == process::id() {
            // SAFETY: this is the last use of the value.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
