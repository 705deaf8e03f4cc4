//! A range of a drive that kernels index through a cache.

use std::{fmt, mem};

use super::{Queues, queues::SharedLender};
use crate::{
    Result,
    storage::array::{ArrayId, ArrayShape, sys},
};

/// How to make an [`Array`].
#[derive(Clone, Debug)]
pub struct ArrayOptions(ArrayShape);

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

    /// Its length in bytes, if it ends before the drive does.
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
        let lender = queues.lender().clone();
        let descriptor = lender.get()?.lock().create_array(&self.0)?;
        Ok(Array { lender, descriptor, is_open: true })
    }
}

/// What an [`Array`]'s cache has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArrayCounts {
    /// Accesses that found their line cached, or on its way.
    pub hits: u64,
    /// Lines that were brought in, by an access or a prefetch.
    pub misses: u64,
    /// Lines that made room for those.
    pub evictions: u64,
    /// Dirty lines that reached the drive.
    pub write_backs: u64,
}

/// Bytes of a drive, which a kernel takes as an `nvm::Array<T>`, and their cache in GPU memory. The
/// cache lasts from one scope to the next.
///
/// Dropping it flushes, and can report a loss only on stderr. [`Array::close`] returns that.
pub struct Array {
    lender: SharedLender,
    descriptor: sys::nvm_array,
    is_open: bool,
}

impl Array {
    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.descriptor.bytes
    }

    /// What its cache has done so far.
    pub fn counts(&self) -> Result<ArrayCounts> {
        let sys::nvm_array_counts { hits, misses, evictions, write_backs } =
            self.lender.get()?.lock().counts(self.id())?;
        Ok(ArrayCounts { hits, misses, evictions, write_backs })
    }

    /// Moves all that kernels have written to stable storage. Lines that fail stay dirty, for the
    /// next call. It is refused inside a scope of its queues.
    pub fn flush(&mut self) -> Result<()> {
        self.lender.get()?.lock().flush(self.id(), &mut || false)
    }

    /// Flushes it and frees its cache. An error says how many lines were lost.
    pub fn close(mut self) -> Result<()> {
        let mut lender = self.lender.get()?.lock();
        lender.require_no_launch("close")?;
        self.is_open = false;
        lender.close(self.id(), &mut || false)
    }

    fn id(&self) -> ArrayId {
        ArrayId::of(&self.descriptor)
    }

    pub(super) fn descriptor_for(&self, lender: &SharedLender) -> Result<sys::nvm_array> {
        lender.get()?.lock().require_array(self.id()).map(|()| self.descriptor)
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if let (true, Ok(lender)) = (mem::take(&mut self.is_open), self.lender.get()) {
            lender.lock().abandon(self.id());
        }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("size", &self.size()).finish_non_exhaustive()
    }
}
