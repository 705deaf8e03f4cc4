//! The lock that keeps a second writer from a file.
//!
//! It belongs to the open file and not to the process, so it also holds between two drives of one
//! program, and outlives a killed process for as long as the kernel is still writing for it. Each of
//! a writer's descriptors locks a byte of its own. The bytes lie past any end of file, where they
//! hinder no I/O even if locks are mandatory, as on SMB.

use std::{fs::File, process, time::Duration};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
};

use crate::wait::Backoff;

const FIRST_BYTE: i64 = 1 << 62;
/// The kernel closes a dead writer's io_uring a moment after the process has gone.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

fn set(file: &File, byte: i64, kind: i32) -> nix::Result<()> {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    let range = libc::flock { l_type, l_whence, l_start: FIRST_BYTE + byte, l_len: 1, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).map(drop)
}

/// Says which process has locked some descriptors.
#[derive(Debug)]
pub struct Lock(u32);

impl Lock {
    /// Returns nothing if another writer has the file. A file system without locks refuses nobody.
    pub fn take<'a>(files: impl Iterator<Item = &'a File>) -> Option<Self> {
        let mut locks = (0..).zip(files).map(|(byte, file)| {
            let is_free =
                || !matches!(set(file, byte, libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES));
            Backoff::SLEEP.until(LOCK_TIMEOUT, is_free)
        });
        locks.all(|is_taken| is_taken).then(|| Self(process::id()))
    }

    /// Closing would not do, since a forked child shares the descriptors. For the same reason, only
    /// the parent may unlock them.
    pub fn release<'a>(&self, files: impl Iterator<Item = &'a File>) {
        for (byte, file) in (0..).zip(files).filter(|_| self.0 == process::id()) {
            // If this fails, the lock ends with the last descriptor.
            let _ = set(file, byte, libc::F_UNLCK);
        }
    }
}
