//! Giving a file its length, and replacing one whole.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
    thread,
    time::Duration,
};

use atomic_write_file::AtomicWriteFile;
use crossbeam_channel::RecvTimeoutError;
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};

use crate::{Error, Result, error, system::block_file_size_signal, units::Bytes};

/// How often a save starts the writeback of what has been written.
const WRITEBACK_INTERVAL: Duration = Duration::from_millis(5);

/// Gives a file `bytes`, or leaves it as it was. New ones are reserved where the file system can, so
/// that a full disk shows now.
pub fn set_length(file: &File, name: &Path, bytes: u64) -> Result<()> {
    let set = || {
        block_file_size_signal();
        let (before, after) = (file.metadata()?.len(), i64::try_from(bytes).or(Err(Errno::EFBIG))?);
        if bytes <= before {
            return file.set_len(bytes);
        }
        match fallocate(file, FallocateFlags::empty(), before as i64, after - before as i64) {
            Err(Errno::EOPNOTSUPP) => file.set_len(bytes),
            reserved => reserved.or_else(|cause| file.set_len(before).and(Err(cause.into()))),
        }
    };
    // The signal stays blocked in that thread alone.
    let result: io::Result<()> = thread::scope(|threads| {
        thread::Builder::new().spawn_scoped(threads, set)?.join().expect("it does not panic")
    });
    result.map_err(|cause| {
        Error::os(format!("cannot give {} {}", name.display(), Bytes(bytes)), cause)
    })
}

/// Runs `write`, and starts the writeback of what it has written to `file` meanwhile.
fn with_write_behind(file: &File, write: impl FnOnce() -> Result<()>) -> Result<()> {
    let (done, waiting) = crossbeam_channel::bounded::<()>(0);
    let write_behind = move || {
        while waiting.recv_timeout(WRITEBACK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // SAFETY: the call names no memory. It reports no failure that the final sync would then miss.
            unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        }
    };
    thread::scope(|threads| {
        // Without this thread, the final sync only takes longer.
        let _helper = thread::Builder::new().spawn_scoped(threads, write_behind);
        let _ends_helper = done;
        write()
    })
}

/// Has `write` fill and sync a new file of `bytes`, and only then gives that the name `path`. `write` gets
/// a path to open the new file by.
pub fn replace(path: &Path, bytes: u64, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let what = format!("cannot save {}", path.display());
    let failed = |cause| Error::os(&what, cause);
    if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
        return Err(error!(Invalid, "{what}: it is not a regular file"));
    }
    let file = AtomicWriteFile::open(path).map_err(failed)?;
    set_length(file.as_file(), path, bytes)?;
    // The new file has the old one's permissions, which may not let its owner open it again.
    let permissions = file.metadata().map_err(failed)?.permissions();
    let needs_more = permissions.mode() & 0o600 != 0o600;
    if needs_more {
        file.set_permissions(Permissions::from_mode(0o600)).map_err(failed)?;
    }
    // The new file may have no name yet.
    let descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
    with_write_behind(file.as_file(), || write(descriptor.as_ref()))
        .map_err(|error| error.context(&what))?;
    if needs_more {
        file.set_permissions(permissions).map_err(failed)?;
    }
    file.commit().map_err(failed)
}
