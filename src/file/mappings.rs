//! The two mappings of a file set. A mapping needs no descriptor, and follows its file through a rename.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use memmap2::MmapOptions;

use super::{
    OpenFile, ZONE,
    layout::{Layout, Placement},
    mapping::Mapping,
    probe::last_page_before,
};
use crate::{Error, Result, nvme::dma::HostMemory, system::page_bytes};

/// The most that `MADV_WILLNEED` is sure to read at once.
const WILLNEED_BYTES: u64 = 128 << 10;

pub struct Mappings {
    /// What the CPU copies from and to. There is none if the engine does not copy, or too many sets are
    /// mapped.
    pub copies: Option<Mapping>,
    /// What is filled zone by zone, synced, and pinned for GPUs. The CPU never reads it, so it keeps its
    /// files when a SIGBUS puts zeros into the other mapping.
    pub zones: Arc<HostMemory>,
    /// Whether `copies` may be written.
    is_writable: bool,
    is_retired: AtomicBool,
}

fn advise(start: *const u8, bytes: u64, advice: i32) -> bool {
    // SAFETY: the callers name parts of our own mappings, and none of their advice changes any contents.
    unsafe { libc::madvise(start.cast_mut().cast(), bytes as usize, advice) == 0 }
}

/// Maps the bytes of `file` that `placement` has, at `start`.
///
/// # Safety
/// The pages from `start` must be part of a mapping of ours from which nothing borrows.
unsafe fn map_at(
    start: *const u8,
    placement: &Placement,
    file: &File,
    writable: bool,
) -> io::Result<()> {
    let (bytes, offset) = (placement.end() - placement.start, placement.bytes.start as i64);
    let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
    // SAFETY: the caller's promise. Linux replaces the old pages at once, so other threads may copy.
    let mapped = unsafe {
        libc::mmap(start as _, bytes as usize, protection, flags, file.as_raw_fd(), offset)
    };
    if mapped == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // A forked child's copy would keep a writer's lock.
    advise(start, bytes, libc::MADV_DONTFORK);
    Ok(())
}

/// Maps `bytes` of zeros at `start`. Their page tables are filled in, so that they count as cached.
///
/// # Safety
/// As for `map_at`.
unsafe fn map_zeros(start: *const u8, bytes: u64) -> io::Result<()> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_POPULATE;
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(start as _, bytes as usize, libc::PROT_READ, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

impl Mappings {
    /// Takes addresses for all of `layout` by mapping its `first` file, so that Linux aligns them for huge
    /// pages. [`Mappings::map`] must follow for every file.
    pub fn reserve(
        layout: &Layout,
        first: &OpenFile,
        copies: bool,
        is_writable: bool,
    ) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(layout.files[0].bytes.start);
        options.len(layout.mapped_bytes.next_multiple_of(page_bytes()) as usize);
        let reserve = || {
            options.map_raw_read_only(first.file()).map_err(|cause| Error::os("mmap failed", cause))
        };
        let zones = Arc::new(HostMemory::from_map(reserve()?));
        let copies = if copies { Mapping::new(reserve()?, is_writable).ok() } else { None };
        let copies_start = copies.as_ref().map(|copies| copies.map.as_ptr());
        for base in copies_start.into_iter().chain([zones.pointer(0, 0).cast_const()]) {
            for hole in layout.holes() {
                // SAFETY: both mappings have all of the layout's addresses, and lend no slices.
                unsafe { map_zeros(base.wrapping_add(hole.start as usize), hole.end - hole.start) }
                    .map_err(|cause| Error::os("mmap failed", cause))?;
            }
        }
        Ok(Self { copies, zones, is_writable, is_retired: AtomicBool::new(false) })
    }

    /// Puts `file` at its place in both mappings.
    pub fn map(&self, placement: &Placement, file: &File) -> Result<()> {
        let failed = |cause: io::Error| {
            let is_at_limit = cause.kind() == io::ErrorKind::OutOfMemory;
            let error = Error::os(format!("cannot map {}", placement.path.display()), cause);
            if is_at_limit {
                return error.with_help(
                    "each file takes two mappings, and vm.max_map_count is their limit",
                );
            }
            error
        };
        let bytes = placement.end() - placement.start;
        let start = self.zones.pointer(placement.start, bytes);
        // SAFETY: `pointer` has checked the range, and the mapping lends no slices.
        unsafe { map_at(start, placement, file, false) }.map_err(failed)?;
        // A fault then reads a whole zone, and into one huge page if the file system can.
        advise(start, bytes, libc::MADV_HUGEPAGE);
        if let Some(copies) = &self.copies {
            let base = copies.map.as_ptr();
            let start = base.wrapping_add(placement.start as usize);
            // SAFETY: this mapping is as long as the other, and lends no slices either.
            unsafe { map_at(start, placement, file, self.is_writable) }.map_err(failed)?;
            // Every copy touches the file's last page, which must not read its neighbours in. Advice for
            // that page alone would make a third mapping, for which a set of many files has no room.
            let is_alone = bytes.next_multiple_of(page_bytes()) == self.zones.bytes();
            let first = if is_alone { last_page_before(bytes) } else { 0 };
            advise(start.wrapping_add(first as usize), bytes - first, libc::MADV_RANDOM);
        }
        Ok(())
    }

    /// Ends all use of both mappings, since one of their files could not be mapped again.
    pub fn retire(&self) {
        self.is_retired.store(true, SeqCst);
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    /// Moves the writes to one file to stable storage, through the descriptor that it was mapped from.
    pub fn sync(&self, placement: &Placement) -> io::Result<()> {
        let bytes = placement.end() - placement.start;
        let start = self.zones.pointer(placement.start, bytes);
        // SAFETY: `pointer` has checked the range, and the call changes no memory.
        match unsafe { libc::msync(start.cast(), bytes as usize, libc::MS_SYNC) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The addresses that are in `zones`.
    pub fn bytes_of(&self, zones: &Range<u64>) -> Range<u64> {
        zones.start * ZONE..(zones.end * ZONE).min(self.zones.bytes())
    }

    /// Reads what is not cached of `zones`, and fills in their page tables. What cannot be read is
    /// left for a later read to report.
    pub fn load(&self, zones: &Range<u64>) {
        let Range { start, end } = self.bytes_of(zones);
        if advise(self.zones.pointer(start, end - start), end - start, libc::MADV_POPULATE_READ) {
            return;
        }
        // Linux before 5.14 has only this advice, which reads little at a time and does not wait.
        for offset in (start..end).step_by(WILLNEED_BYTES as usize) {
            let bytes = WILLNEED_BYTES.min(end - offset);
            advise(self.zones.pointer(offset, bytes), bytes, libc::MADV_WILLNEED);
        }
    }
}
