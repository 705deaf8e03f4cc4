//! A range of a drive that kernels index through a cache.

use std::{fmt, sync::Arc};

use super::{
    Queues,
    queues::{SharedState, with},
};
use crate::{
    Result,
    engine::array::{ArrayCounts, cache::ArrayShape, sys},
};

/// How to make an [`Array`].
#[derive(Clone, Debug)]
pub struct ArrayOptions(pub(crate) ArrayShape);

impl ArrayOptions {
    /// The whole drive, read-only, behind a cache of at most `cache_bytes` in lines of 4 KiB.
    pub fn new(cache_bytes: u64) -> Self {
        Self(ArrayShape { cache_bytes, ..ArrayShape::default() })
    }

    /// The byte of the drive at which it starts: a multiple of its items' alignment.
    pub fn offset(&mut self, offset: u64) -> &mut Self {
        self.0.offset = offset;
        self
    }

    /// The array's length in bytes, if it ends before the drive does.
    pub fn size(&mut self, bytes: u64) -> &mut Self {
        self.0.bytes = Some(bytes);
        self
    }

    /// The bytes in a line: a power of two from 512 to 65536, and at least a block.
    pub fn line_size(&mut self, bytes: u64) -> &mut Self {
        self.0.line_bytes = Some(bytes);
        self
    }

    /// Whether kernels may write it. It then shares no block with another array.
    pub fn write(&mut self, write: bool) -> &mut Self {
        self.0.writable = write;
        self
    }

    /// Makes an array for the scopes of `queues`.
    pub fn create(&self, queues: &Queues) -> Result<Array> {
        queues.array(self)
    }
}

impl<S> Queues<S> {
    /// Makes an array for these queues' kernels. It is refused during a launch.
    pub fn array(&self, options: &ArrayOptions) -> Result<Array> {
        let queues = Arc::downgrade(&self.state);
        let write_back = |serial| {
            Arc::new(move || match queues.upgrade().filter(|state| state.get().is_ok()) {
                Some(state) => with(&state, |state| state.write_back(serial)),
                None => Ok(()),
            }) as _
        };
        let descriptor = with(&self.state, |state| state.create_array(&options.0, write_back))?;
        Ok(Array(Arc::new(Owner { state: self.state.clone(), descriptor })))
    }
}

pub(crate) struct Owner {
    pub state: SharedState,
    pub descriptor: sys::nvm_array,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Ok(state) = self.state.get() {
            state.lock().drop_array(self.descriptor.drive.array_serial);
        }
    }
}

/// Bytes of a drive, which a kernel takes as an `nvm::Array<T>`, and their cache in GPU memory. The
/// cache lasts from one scope to the next. Clones are the same array.
///
/// Dropping the last clone flushes, and can report a loss only on stderr. [`Array::close`] returns
/// that.
#[derive(Clone)]
pub struct Array(pub(crate) Arc<Owner>);

impl Array {
    /// The array's length in bytes.
    pub fn size(&self) -> u64 {
        self.0.descriptor.bytes
    }

    /// What its cache has done so far.
    pub fn counts(&self) -> Result<ArrayCounts> {
        with(&self.0.state, |state| state.array(self.serial())?.counts())
    }

    /// Moves all that kernels have written to stable storage. Lines that fail stay dirty, for the
    /// next call. It is refused inside a scope of its queues.
    pub fn flush(&mut self) -> Result<()> {
        with(&self.0.state, |state| state.flush(self.serial()))
    }

    /// Flushes it and frees its cache. An error says how many lines were lost. Closing it again, or
    /// after its queues, does nothing.
    pub fn close(self) -> Result<()> {
        let state = self.0.state.get_if_open()?;
        state.map_or(Ok(()), |state| state.lock().close_array(self.serial()))
    }

    pub(crate) fn serial(&self) -> u32 {
        self.0.descriptor.drive.array_serial
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("size", &self.size()).finish_non_exhaustive()
    }
}
