//! A mapping that survives its file failing or shrinking.
//!
//! A page that has gone raises SIGBUS, which `sigbus.rs` handles. The page in which a truncated file
//! now ends raises nothing: its rest reads as zeros. So every copy also touches the mapping's last
//! page, which such a truncation has removed. Only a copy from that page itself has to ask the kernel
//! for the length.

use std::{
    fs::File,
    ptr,
    sync::atomic::{Ordering, fence},
};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{
    Backing,
    open::Extent,
    probe::{all_cached, page_bytes},
    sigbus::SigbusGuard,
};
use crate::{Error, Result, error, nvme::soft::walk::Segment};

/// The whole of a file, mapped.
pub struct Mapped {
    // First, so that the handler forgets the range before it is unmapped.
    guard: SigbusGuard,
    map: MmapRaw,
    /// Joined files have none.
    file: Option<File>,
    /// Where the last page starts.
    last_page: u64,
    writable: bool,
}

impl Mapped {
    /// Maps `backing` for reading.
    pub fn new(backing: &Backing) -> Result<Self> {
        Self::open(backing, false)
    }

    /// The same for reads at random, which bring no neighbours in. It refuses a file of tmpfs that has
    /// holes, which they would allocate.
    pub fn for_random_reads(backing: &Backing) -> Option<Self> {
        let allocates = backing.is_in_memory() && backing.unwritten_share(0..u64::MAX) > 0.0;
        let mapped = (!allocates).then(|| Self::new(backing).ok())??;
        mapped.map.advise(Advice::Random).ok().map(|()| mapped)
    }

    /// The same as `new`, and for writing if that is wanted and the file system allows it.
    pub(super) fn open(backing: &Backing, writable: bool) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.len(backing.bytes() as usize);
        let written = writable.then(|| options.map_raw(backing.file()).ok()).flatten();
        let writable = written.is_some();
        let map = written
            .map_or_else(|| options.map_raw_read_only(backing.file()), Ok)
            .map_err(|cause| Error::os("mmap failed", cause))?;
        let file = backing.file().try_clone().map_err(|cause| Error::os("dup failed", cause))?;
        let last_page = (map.len() - 1) / page_bytes() * page_bytes();
        // Touching it must not read its neighbours in as well. It is only advice.
        let _ = map.advise_range(Advice::Random, last_page, map.len() - last_page);
        Ok(Self { file: Some(file), last_page: last_page as u64, ..Self::over(map, writable)? })
    }

    /// Takes a mapping of several files, for `copy_before`.
    pub(super) fn over(map: MmapRaw, writable: bool) -> Result<Self> {
        // SAFETY: `Self` holds the mapping, drops the guard before it, and lends no slice of it.
        let guard = unsafe { SigbusGuard::new(map.as_ptr(), map.len(), writable) }?;
        Ok(Self { guard, map, file: None, last_page: 0, writable })
    }

    fn pointer(&self, offset: u64, length: usize) -> *const u8 {
        assert!(offset as usize + length <= self.map.len(), "outside the file");
        self.map.as_ptr().wrapping_add(offset as usize)
    }

    /// Whether no page has failed. Once one has, no copy can be trusted again.
    pub(super) fn is_intact(&self) -> bool {
        // The copy's loads must come before this one, or it could miss that they saw zero pages.
        fence(Ordering::Acquire);
        !self.guard.is_broken()
    }

    /// Whether the copies just made, of bytes before `end`, had the file's data.
    #[inline]
    pub(super) fn confirm(&self, end: u64) -> bool {
        self.confirm_by(self.last_page, end)
    }

    /// The same for a file whose last page is mapped at `last_page`.
    #[inline]
    fn confirm_by(&self, last_page: u64, end: u64) -> bool {
        // A truncation removes whole pages before it zeroes the partial one. So if the copy's loads
        // saw those zeros, this later check sees the truncation.
        fence(Ordering::Acquire);
        if end > last_page {
            return self.reaches(end) && self.is_intact();
        }
        // SAFETY: it is inside the mapping, which the handler keeps readable.
        unsafe { self.pointer(last_page, 1).read_volatile() };
        self.is_intact()
    }

    #[cold]
    fn reaches(&self, end: u64) -> bool {
        self.file.as_ref().is_some_and(|it| Extent::of(it).is_ok_and(|extent| extent.bytes >= end))
    }

    /// Copies `length` bytes from `offset`. They are right if `confirm` says so afterwards.
    ///
    /// # Safety
    /// `to` must be writable for `length` bytes.
    pub(super) unsafe fn copy(&self, offset: u64, to: *mut u8, length: usize) {
        // SAFETY: `pointer` checks the source, the handler keeps it readable, and the caller
        // vouches for `to`.
        unsafe { ptr::copy_nonoverlapping(self.pointer(offset, length), to, length) }
    }

    /// Fills `to` from `offset`, in a file whose last page is mapped at `last_page`. Returns whether it
    /// then has the file's data.
    ///
    /// # Safety
    /// The segments must be writable.
    pub(super) unsafe fn copy_before(
        &self,
        last_page: u64,
        mut offset: u64,
        to: impl Iterator<Item = Segment>,
    ) -> bool {
        for segment in to {
            // SAFETY: the caller's promise.
            unsafe { self.copy(offset, segment.start, segment.length) };
            offset += segment.length as u64;
        }
        self.confirm_by(last_page, offset)
    }

    /// Copies `from` to `offset`. Returns whether it could, and no page has failed.
    ///
    /// # Safety
    /// The segments must be readable.
    pub(super) unsafe fn store(&self, mut offset: u64, from: &[Segment]) -> bool {
        for segment in from.iter().filter(|_| self.writable) {
            let to = self.pointer(offset, segment.length).cast_mut();
            // SAFETY: `pointer` checks the target, the handler keeps it writable, and the caller vouches
            // for the source.
            unsafe { ptr::copy_nonoverlapping(segment.start, to, segment.length) };
            offset += segment.length as u64;
        }
        // The stores must come before the load of the mark, which a page that took them has set.
        fence(Ordering::SeqCst);
        self.writable && self.is_intact()
    }

    /// Fills `to` from `offset`.
    pub fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: `to` is a slice of that length.
        unsafe { self.copy(offset, to.as_mut_ptr(), to.len()) };
        if self.confirm(offset + to.len() as u64) {
            return Ok(());
        }
        Err(error!(Os, "cannot read byte {offset} on: the file has shrunk, or its disk has failed"))
    }

    /// Starts loading the first lines at `offset`, and the translation of their page.
    pub(super) fn prefetch(&self, offset: u64, length: u64) {
        #[cfg(target_arch = "x86_64")]
        for at in (0..length.min(1024) as usize).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let line = self.map.as_ptr().wrapping_add(offset as usize).wrapping_add(at);
            // SAFETY: a prefetch never faults, whatever the address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (offset, length);
    }

    /// Fills in the page tables of a range at once, which is cheaper than a fault for each part.
    pub(super) fn populate(&self, offset: u64, length: u64) {
        // Kernels before 5.14 refuse, and the pages then fault in one by one.
        let _ = self.map.advise_range(Advice::PopulateRead, offset as usize, length as usize);
    }

    /// Whether the kernel says that all of a range of up to 2 MiB is in the page cache.
    pub(super) fn is_cached(&self, offset: u64, length: u64) -> bool {
        all_cached(self.pointer(offset, length as usize), length as usize).unwrap_or(false)
    }
}
