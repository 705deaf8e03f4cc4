//! A mapping that survives its file failing or shrinking.
//!
//! A page that has gone raises SIGBUS, which `sigbus.rs` handles. The page in which a truncated file
//! now ends raises nothing: its rest reads as zeros. So every copy also touches the file's last
//! page, which such a truncation has removed. Only a copy from that page itself has to ask the kernel
//! for the length.

use std::{
    mem, ptr,
    sync::atomic::{Ordering, fence},
};

use memmap2::{Advice, MmapRaw};

use super::{Run, Segment, probe::all_cached, sigbus::SigbusGuard};
use crate::Result;

const LINE_BYTES: u64 = 64;
/// The bytes that are prefetched at once. Two such groups fit the CPU's nearest cache.
const PREFETCHED_GROUP: u64 = 2048;
/// The most of one run that is prefetched. The CPU's own prefetcher follows it from there.
const MOST_PREFETCHED: u64 = 1024;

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

    /// Whether it may be stored to.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Copies `run` to its memory. [`Mapping::confirm_copies`] must follow.
    ///
    /// # Safety
    /// The run's memory must be writable.
    #[inline]
    pub unsafe fn copy_out(&self, run: &Run) {
        let (from, length) = (self.pointer(run.offset, run.bytes as usize), run.bytes as usize);
        // SAFETY: `pointer` checks the source, the handler keeps it readable, and the caller vouches for the
        // target.
        unsafe { ptr::copy_nonoverlapping(from, run.address as *mut u8, length) };
    }

    /// Whether the copies so far, up to the address `end`, have the data of a file whose last page is mapped
    /// at `last_page`. `reaches` says whether the file still has the bytes before an address.
    #[inline]
    pub fn confirm_copies(
        &self,
        end: u64,
        last_page: u64,
        reaches: impl FnOnce(u64) -> bool,
    ) -> bool {
        // A truncation removes whole pages before it zeroes the partial one. So if the copy's loads
        // saw those zeros, the later check sees the truncation.
        fence(Ordering::Acquire);
        if end > last_page {
            return reaches(end) && self.is_intact();
        }
        // SAFETY: the page is inside the mapping, which the handler keeps readable.
        unsafe { self.pointer(last_page, 1).read_volatile() };
        self.is_intact()
    }

    /// Copies the bytes from `offset` to the segments `to`, and returns the offset after them.
    /// [`Mapping::confirm_copies`] must follow.
    ///
    /// # Safety
    /// The segments must be writable.
    #[inline]
    pub unsafe fn copy_to_segments(
        &self,
        mut offset: u64,
        to: impl Iterator<Item = Segment>,
    ) -> u64 {
        for Segment { start, length } in to {
            // SAFETY: the caller's promise.
            unsafe { self.copy_out(&Run { offset, bytes: length as u64, address: start as u64 }) };
            offset += length as u64;
        }
        offset
    }

    /// Copies `run` from its memory. [`Mapping::has_taken_stores`] must follow.
    ///
    /// # Safety
    /// The mapping must be writable, the run must be inside a file, and its memory must be readable.
    #[inline]
    pub unsafe fn copy_in(&self, run: &Run) {
        let (to, length) = (self.pointer(run.offset, run.bytes as usize), run.bytes as usize);
        // SAFETY: `pointer` checks the target, the handler keeps it writable, and the caller vouches for the
        // source.
        unsafe { ptr::copy_nonoverlapping(run.address as *const u8, to.cast_mut(), length) };
    }

    /// Whether the stores so far have all gone to the files' own pages.
    pub fn has_taken_stores(&self) -> bool {
        // The stores must come before the load of the mark, which a page that took them has set.
        fence(Ordering::SeqCst);
        self.is_intact()
    }

    /// Starts loading the first lines at `offset`, and the translation of their page.
    #[inline]
    pub fn prefetch(&self, offset: u64, length: u64) {
        let mut line = offset - offset % LINE_BYTES;
        while line < offset + length.min(MOST_PREFETCHED) {
            prefetch_line(self.map.as_ptr().wrapping_add(line as usize));
            line += LINE_BYTES;
        }
    }

    /// Calls `copy` with each of `runs` in turn, which are prefetched a group ahead. A prefetch waits for its
    /// page's translation, so only those that come back to back overlap.
    #[inline]
    pub fn for_each_prefetched(&self, runs: &[Run], mut copy: impl FnMut(&Run)) {
        let typical = runs.first().map_or(0, |run| run.bytes).clamp(LINE_BYTES, MOST_PREFETCHED);
        let mut earlier: &[Run] = &[];
        for group in runs.chunks((PREFETCHED_GROUP / typical) as usize) {
            group.iter().for_each(|run| self.prefetch(run.offset, run.bytes));
            mem::replace(&mut earlier, group).iter().for_each(&mut copy);
        }
        earlier.iter().for_each(copy);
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

#[inline]
fn prefetch_line(line: *const u8) {
    // SAFETY: a prefetch never faults, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.cast());
    }
    // SAFETY: a prefetch never faults, whatever the address.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly));
    }
}
