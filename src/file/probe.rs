//! Asking the kernel whether a file's pages are in the page cache.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
};

use memmap2::MmapOptions;
use nix::{
    fcntl::{PosixFadviseAdvice, posix_fadvise},
    sys::{
        resource::{UsageWho, getrusage},
        statfs::{TMPFS_MAGIC, fstatfs},
    },
};

use super::Backing;

/// The unit in which a file's presence in the page cache is tracked.
pub const ZONE: u64 = 2 << 20;

/// The question that gets a true answer for one file.
pub enum Probe {
    /// None is needed: the file lives in memory, and has no holes.
    Always,
    Mincore,
    /// A read from this descriptor that may not wait. `mincore` calls every page cached for a
    /// process that may not write the file.
    NoWait(File),
    /// There is none. The file lives in memory, where a mapping would allocate its holes, or its file
    /// system refuses reads that may not wait, as NFS, FUSE and overlayfs do.
    None,
}

impl Probe {
    pub fn of(backing: &Backing) -> Self {
        let in_memory = backing.is_in_memory();
        let allocated = backing.file().metadata().map_or(0, |file| 512 * file.blocks());
        if in_memory && allocated >= backing.bytes() {
            return Self::Always;
        }
        if mincore_is_truthful(backing) {
            return Self::Mincore;
        }
        let Some(file) = backing.reopen(0).ok().filter(|_| !in_memory) else { return Self::None };
        // A miss starts a read of its page. This keeps it from reading ahead too.
        let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        match read_without_waiting(&file, 0) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Self::None,
            _ => Self::NoWait(file),
        }
    }

    /// Whether a zone's `length` bytes at `offset` are cached. They are mapped at `start`. Without
    /// `mincore`, three pages speak for all.
    pub fn finds(&self, start: *const u8, offset: u64, length: u64) -> bool {
        match self {
            Self::Always => true,
            // One page is quicker to ask about, and settles most zones that are not cached.
            Self::Mincore => {
                [1, length].iter().all(|&n| all_cached(start, n as usize).unwrap_or(false))
            }
            Self::NoWait(file) => [0, length / 2, length - 1].iter().all(|at| {
                is_hit(|| read_without_waiting(file, offset + at).is_ok_and(|read| read))
            }),
            Self::None => false,
        }
    }
}

impl Backing {
    /// Whether it is a file of tmpfs, whose only copy is the page cache's.
    pub fn is_in_memory(&self) -> bool {
        !self.is_device()
            && fstatfs(self.file()).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC)
    }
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
    let mut byte = 0u8;
    let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: the one vector is `byte`.
    match unsafe { libc::preadv2(file.as_raw_fd(), &to, 1, offset as i64, libc::RWF_NOWAIT) } {
        ..0 => Err(io::Error::last_os_error()),
        read => Ok(read == 1),
    }
}

/// No page past the end of a file is cached, so a kernel that says one is tells us nothing.
fn mincore_is_truthful(backing: &Backing) -> bool {
    let past_the_end = (backing.bytes() + (1 << 30)).next_multiple_of(ZONE);
    let map = MmapOptions::new().offset(past_the_end).len(1).map_raw_read_only(backing.file());
    map.and_then(|map| all_cached(map.as_ptr(), 1)).is_ok_and(|cached| !cached)
}

pub(super) fn page_bytes() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Asks `mincore` about a mapped range of up to 2 MiB.
pub(super) fn all_cached(start: *const u8, length: usize) -> io::Result<bool> {
    let page = page_bytes();
    let before = start as usize % page;
    let mut states = [0u8; 513];
    let states = &mut states[..(before + length).div_ceil(page)];
    // SAFETY: `states` has a byte for each page, and the call checks the range itself.
    match unsafe {
        libc::mincore(start.wrapping_sub(before) as _, before + length, states.as_mut_ptr())
    } {
        0 => Ok(states.iter().all(|state| state & 1 == 1)),
        _ => Err(io::Error::last_os_error()),
    }
}
