//! Memory that is replaced by more as the work grows.

use crate::{Result, nvme::dma::Length};

/// Allocations of which only the last is used. The earlier ones stay until this is dropped, since freeing
/// GPU memory waits for every running kernel.
pub struct Growing<T> {
    allocations: Vec<T>,
    /// The length of the last.
    length: u64,
}

impl<T> Default for Growing<T> {
    fn default() -> Self {
        Self { allocations: Vec::new(), length: 0 }
    }
}

impl<T> Growing<T> {
    /// An allocation of at least `length`. If the last one is shorter, `allocate` makes the next.
    pub fn reserve(
        &mut self,
        length: Length,
        allocate: impl FnOnce(Length) -> Result<T>,
    ) -> Result<&T> {
        if self.allocations.is_empty() || self.length < length.0 {
            self.allocations.push(allocate(length)?);
            self.length = length.0;
        }
        Ok(self.last().expect("there is one by now"))
    }

    /// Has the next `reserve` allocate, whatever its length.
    pub fn give_up_last(&mut self) {
        self.length = 0;
    }

    /// The allocation that is in use.
    pub fn last(&self) -> Option<&T> {
        self.allocations.last()
    }
}
