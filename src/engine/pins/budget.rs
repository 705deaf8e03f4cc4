//! How much of the page cache all processes under one memory limit may pin between them.
//!
//! No counter of the kernel shows a pin, and one pin too many gets a process killed. So processes keep
//! a ledger, in read locks on the file that states each limit: one byte for each pinned zone, at an
//! offset that a hash of the zone's file gives. Locks on one zone coincide, as its pages do, and the
//! kernel removes a process's locks however it ends. They need no right to write anything.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    path::PathBuf,
    process,
};

use nix::fcntl::{FcntlArg, fcntl};

use crate::{
    Error, Result,
    file::{StrictVersion, ZONE},
    system,
};

/// A file's zones are numbered in the low bits of an offset, and its hash has the rest.
const ZONE_BITS: u32 = 32;
const LEDGER_END: u64 = 1 << 62;

fn lock_on(bytes: Range<u64>, kind: i32) -> libc::flock {
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// How many bytes of a ledger anyone has locked. `ledger` itself must hold no lock.
fn locked_bytes(ledger: &File) -> nix::Result<u64> {
    let (mut sum, mut unknown) = (0, Vec::from_iter(Some(0..LEDGER_END)));
    while let Some(range) = unknown.pop() {
        // This finds any one lock in the range.
        let mut found = lock_on(range.clone(), libc::F_WRLCK);
        fcntl(ledger, FcntlArg::F_OFD_GETLK(&mut found))?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            let end =
                if found.l_len == 0 { LEDGER_END } else { (found.l_start + found.l_len) as u64 };
            let (start, end) = (range.start.max(found.l_start as u64), range.end.min(end));
            sum += end - start;
            unknown.extend(
                [range.start..start, end..range.end].into_iter().filter(|it| !it.is_empty()),
            );
        }
    }
    Ok(sum)
}

/// The entries of one version of one file, in the ledger of each limit.
pub struct Budget {
    first: u64,
    ledgers: Vec<(PathBuf, File)>,
    process: u32,
}

impl Budget {
    pub fn open(version: &StrictVersion) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        version.hash(&mut hasher);
        let first = ((hasher.finish() % LEDGER_END) >> ZONE_BITS) << ZONE_BITS;
        let ledgers = system::memory_limits().into_iter().map(|limit| {
            let file = File::open(&limit.file).map_err(|cause| failure(&limit.file, cause))?;
            Ok((limit.file, file))
        });
        Ok(Self { first, ledgers: ledgers.collect::<Result<_>>()?, process: process::id() })
    }

    fn set(&self, zones: &Range<u64>, kind: i32) -> Result<()> {
        let lock = lock_on(self.first + zones.start..self.first + zones.end, kind);
        self.ledgers.iter().try_for_each(|(path, file)| {
            fcntl(file, FcntlArg::F_OFD_SETLK(&lock))
                .map(drop)
                .map_err(|cause| failure(path, cause))
        })
    }

    /// Enters `zones`, unless all entries would then take more than `percent` of the room under a
    /// limit. It counts after entering them, so of two processes at once, at least one sees the other.
    pub fn reserve(&self, zones: &Range<u64>, percent: u64) -> Result<bool> {
        self.set(zones, libc::F_RDLCK)?;
        let fits = system::memory_limits().iter().try_fold(true, |fits, limit| {
            let locked = File::open(&limit.file).and_then(|ledger| Ok(locked_bytes(&ledger)?));
            let locked = locked.map_err(|cause| failure(&limit.file, cause))?;
            Ok(fits && locked <= limit.room / 100 * percent / ZONE)
        });
        if !matches!(fits, Ok(true)) {
            self.release(zones);
        }
        fits
    }

    pub fn release(&self, zones: &Range<u64>) {
        // An entry that stays only makes the budget smaller.
        let _ = self.set(zones, libc::F_UNLCK);
    }
}

fn failure(ledger: &std::path::Path, cause: impl Into<std::io::Error>) -> Error {
    Error::os(format!("cannot account for pins by locks on {}", ledger.display()), cause)
}

impl Drop for Budget {
    /// Closing would not do, since a forked child shares the descriptors.
    fn drop(&mut self) {
        if self.process == process::id() {
            self.release(&(0..1 << ZONE_BITS));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_counts_each_locked_byte_once_and_forgets_a_closed_holder() {
        let ledger = tempfile::NamedTempFile::new().unwrap();
        let holders = [5..9, 0..6, 7..8, 1 << 40..(1 << 40) + 3].map(|bytes| {
            let holder = File::open(&ledger).unwrap();
            fcntl(&holder, FcntlArg::F_OFD_SETLK(&lock_on(bytes, libc::F_RDLCK))).unwrap();
            holder
        });
        assert_eq!(locked_bytes(ledger.as_file()), Ok(12));
        let [first, _others @ ..] = holders;
        drop(first);
        assert_eq!(locked_bytes(ledger.as_file()), Ok(10));
    }
}
