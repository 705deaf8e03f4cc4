//! Host memory from which copies to a GPU run at the speed of the link.

use std::{
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use super::{Device, Shared};
use crate::{
    Result,
    dma::{HostMemory, Length},
    spec::PAGE,
    system,
};

/// Zeroed, pinned bytes. No kernel or drive learns their address, so they can be a slice.
pub struct PinnedBytes {
    _registration: Shared,
    memory: Arc<HostMemory>,
    length: Length,
}

impl PinnedBytes {
    /// Allocates and pins `length` bytes.
    pub fn new(device: &dyn Device, length: Length) -> Result<Self> {
        let capacity = length.padded(PAGE)?;
        system::check_memory(capacity)?;
        let memory = Arc::new(HostMemory::anonymous(capacity)?);
        Ok(Self { _registration: device.share(&memory)?, memory, length })
    }
}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory lives as long as `self`, and only borrows of `self` reach it.
        unsafe {
            slice::from_raw_parts(self.memory.pointer(0, self.length.0), self.length.0 as usize)
        }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and this borrow is the only one.
        unsafe {
            slice::from_raw_parts_mut(self.memory.pointer(0, self.length.0), self.length.0 as usize)
        }
    }
}
