//! The files under a drive, as the caches above it see them.

use std::{fs::File, ops::Range, sync::Arc};

use super::{FileVersion, PageCache, StrictVersion};
use crate::{Result, nvme::dma::HostMemory};

/// Fills a slice from an offset of the drive, through the page cache.
pub type Reader<'a> = Box<dyn FnMut(u64, &mut [u8]) -> Result<()> + 'a>;

/// Gets a file, the bytes of it that its drive has, and the drive's address of the first.
pub type Visitor<'a> = dyn FnMut(&File, Range<u64>, u64) -> Result<()> + 'a;

/// One file, or several that are joined.
pub trait Files: Send + Sync {
    /// What messages call them.
    fn name(&self) -> String;

    /// The bytes of their drive.
    fn bytes(&self) -> u64;

    /// What reading adds to the page cache.
    fn page_cache(&self) -> PageCache;

    /// Whether the page cache has their only copy.
    fn is_in_memory(&self) -> bool;

    /// A read-only mapping of their drive, in whole pages. An error says why their cached pages cannot
    /// be read in place.
    fn map(&self) -> Result<Arc<HostMemory>>;

    /// Visits each file, in the order of their addresses.
    fn each_file(&self, visit: &mut Visitor<'_>) -> Result<()>;

    /// For one thread, with read-ahead of its own.
    fn reader(&self) -> Reader<'_>;

    /// Whether all of `bytes`, at most a zone, are in the page cache. They are mapped at `start`.
    fn is_cached(&self, start: *const u8, bytes: Range<u64>) -> bool;

    /// The version of their contents, if they have one.
    fn version(&self) -> Option<FileVersion>;

    /// A version that no program can set back.
    fn strict_version(&self) -> Option<StrictVersion>;

    /// Comes after our own writes, so that any later write changes both versions.
    fn settle(&self);

    /// Whether a command has begun to write since the last call.
    fn take_written(&self) -> bool;
}
