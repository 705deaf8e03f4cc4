//! Asking the kernel whether a file's pages are in the page cache.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
};

use memmap2::MmapOptions;
use nix::sys::resource::{UsageWho, getrusage};

use super::OpenFile;
use crate::system::page_bytes;

/// The unit in which a file's presence in the page cache is tracked.
pub const ZONE: u64 = 2 << 20;

/// The question that gets a true answer for one file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// None is needed: the file lives in memory, and has no holes.
    Always,
    Mincore,
    /// A read that may not wait. `mincore` calls every page cached for a process that may not write
    /// the file.
    NoWait,
    /// There is none. The file lives in memory, where a mapping would allocate its holes, or its file
    /// system refuses reads that may not wait, as NFS, FUSE and overlayfs do.
    None,
}

impl Probe {
    pub fn of(file: &OpenFile) -> Self {
        let allocated = file.file().metadata().map_or(0, |found| 512 * found.blocks());
        if file.is_in_memory() && allocated >= file.bytes() {
            return Self::Always;
        }
        if mincore_is_truthful(file) {
            return Self::Mincore;
        }
        if file.is_in_memory() {
            return Self::None;
        }
        // A miss starts a read of its page, which must not read ahead too.
        file.read_no_page_ahead();
        match read_without_waiting(file.file(), 0) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Self::None,
            _ => Self::NoWait,
        }
    }
}

/// Whether `length` bytes at `offset` seem to be cached, by reads that may not wait. Three pages speak
/// for all.
pub(super) fn samples_are_cached(file: &File, offset: u64, length: u64) -> bool {
    let is_cached = |at| is_hit(|| read_without_waiting(file, offset + at).is_ok_and(|read| read));
    [0, length / 2, length - 1].into_iter().all(is_cached)
}

/// Whether `read`, an `RWF_NOWAIT` read, was served from the page cache.
///
/// Its success does not prove that. A miss starts a disk read, and if the thread is preempted until
/// that completes, the call succeeds too. So the thread's count of blocks read must not have grown.
pub(super) fn is_hit(read: impl FnOnce() -> bool) -> bool {
    let disk_reads = || getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.block_reads());
    let before = disk_reads();
    read() && disk_reads() == before
}

/// Whether there is a byte at `offset`. It is an error if that is not cached.
fn read_without_waiting(file: &File, offset: u64) -> io::Result<bool> {
    read_once(file, offset, &mut [0], libc::RWF_NOWAIT).map(|read| read == 1)
}

/// Makes one read call with these `RWF_` flags, and returns how many bytes it gave.
pub(super) fn read_once(
    file: &File,
    offset: u64,
    data: &mut [u8],
    flags: i32,
) -> io::Result<usize> {
    let to = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() };
    // SAFETY: the one vector is `data`.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &to, 1, offset as i64, flags) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

/// No page past the end of a file is cached, so a kernel that says one is tells us nothing.
fn mincore_is_truthful(file: &OpenFile) -> bool {
    let past_the_end = (file.bytes() + (1 << 30)).next_multiple_of(ZONE);
    let map = MmapOptions::new().offset(past_the_end).len(1).map_raw_read_only(file.file());
    map.and_then(|map| all_cached(map.as_ptr(), 1)).is_ok_and(|cached| !cached)
}

/// The start of the page that holds the last byte before `end`.
pub(super) fn last_page_before(end: u64) -> u64 {
    let page = page_bytes();
    end.saturating_sub(1) / page * page
}

/// Asks `mincore` about a mapped range.
pub(super) fn all_cached(start: *const u8, length: usize) -> io::Result<bool> {
    let page = page_bytes() as usize;
    let before = start as usize % page;
    let mut states = [0u8; 512];
    let (first, bytes, step) = (start.wrapping_sub(before), before + length, states.len() * page);
    for done in (0..bytes).step_by(step) {
        let part = step.min(bytes - done);
        // SAFETY: `states` has a byte for each page, and the call checks the range itself.
        if unsafe { libc::mincore(first.wrapping_add(done) as _, part, states.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        if states[..part.div_ceil(page)].iter().any(|state| state & 1 == 0) {
            return Ok(false);
        }
    }
    Ok(true)
}
