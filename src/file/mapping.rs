//! A mapping that survives its file failing or shrinking.
//!
//! A page that has gone raises SIGBUS, which `sigbus.rs` handles. The page in which a truncated file
//! now ends raises nothing: its rest reads as zeros. So every copy also touches the file's last
//! page, which such a truncation has removed. Only a copy from that page itself has to ask the kernel
//! for the length.

use std::{
    ptr,
    sync::atomic::{Ordering, fence},
};

use memmap2::{Advice, MmapRaw};

use super::{Segment, probe::all_cached, sigbus::SigbusGuard};
use crate::Result;

/// A mapping of files that the CPU copies from and to.
pub struct Mapping {
    // First, so that the handler forgets the range before it is unmapped.
    guard: SigbusGuard,
    pub map: MmapRaw,
    writable: bool,
}

impl Mapping {
    pub fn new(map: MmapRaw, writable: bool) -> Result<Self> {
        // SAFETY: `Self` holds the mapping, drops the guard before it, and lends no slice of it.
        let guard = unsafe { SigbusGuard::new(map.as_ptr(), map.len(), writable) }?;
        Ok(Self { guard, map, writable })
    }

    fn pointer(&self, offset: u64, length: usize) -> *const u8 {
        assert!(offset as usize + length <= self.map.len(), "outside the file");
        self.map.as_ptr().wrapping_add(offset as usize)
    }

    /// Whether no page has failed. Once one has, no copy can be trusted again.
    pub fn is_intact(&self) -> bool {
        // The copy's loads must come before this one, or it could miss that they saw zero pages.
        fence(Ordering::Acquire);
        !self.guard.is_broken()
    }

    /// Fills `to` from `offset`, in a file whose last page is mapped at `last_page`. Returns whether `to`
    /// then has the file's data. `reaches` says whether the file still has the bytes before an address.
    ///
    /// # Safety
    /// The segments must be writable.
    #[inline]
    pub unsafe fn load(
        &self,
        mut offset: u64,
        to: impl Iterator<Item = Segment>,
        last_page: u64,
        reaches: impl FnOnce(u64) -> bool,
    ) -> bool {
        for segment in to {
            let from = self.pointer(offset, segment.length);
            // SAFETY: `pointer` checks the source, the handler keeps it readable, and the caller
            // vouches for the target.
            unsafe { ptr::copy_nonoverlapping(from, segment.start, segment.length) };
            offset += segment.length as u64;
        }
        // A truncation removes whole pages before it zeroes the partial one. So if the copy's loads
        // saw those zeros, the later check sees the truncation.
        fence(Ordering::Acquire);
        if offset > last_page {
            return reaches(offset) && self.is_intact();
        }
        // SAFETY: the page is inside the mapping, which the handler keeps readable.
        unsafe { self.pointer(last_page, 1).read_volatile() };
        self.is_intact()
    }

    /// Copies `from` to `offset`. Returns whether it could, and no page has failed.
    ///
    /// # Safety
    /// The segments must be readable.
    pub unsafe fn store(&self, mut offset: u64, from: &[Segment]) -> bool {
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

    /// Starts loading the first lines at `offset`, and the translation of their page.
    pub fn prefetch(&self, offset: u64, length: u64) {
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
    pub fn populate(&self, offset: u64, length: u64) {
        // Kernels before 5.14 refuse, and the pages then fault in one by one.
        let _ = self.map.advise_range(Advice::PopulateRead, offset as usize, length as usize);
    }

    /// Whether the kernel says that all of a range of up to 2 MiB is in the page cache.
    pub fn is_cached(&self, offset: u64, length: u64) -> bool {
        all_cached(self.pointer(offset, length as usize), length as usize).unwrap_or(false)
    }
}
