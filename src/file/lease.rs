//! Asking Linux whether anyone else could be writing a file.
//!
//! A read lease is refused while the file is open or mapped for writing, and a write lease while it has
//! any other open descriptor. So taking a lease proves that there is no such user now. It is dropped at
//! once, since it holds up other programs' opens.

use std::os::fd::AsRawFd;

use linux_raw_sys::general::F_SETSIG;
use nix::errno::Errno;

use super::{OpenFile, open::FileSystem};

/// Who else could be writing a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    None,
    /// Someone has it open for writing. If we have it open for writing too, that may be a reader.
    Some,
    /// Linux will not say: the file is another user's, or its file system is not local.
    Unknown,
}

pub fn other_writers(file: &OpenFile) -> Writers {
    // A write lease would count our own descriptor for `O_DIRECT` as another user.
    if file.file_system() == FileSystem::Other || file.is_writable() && file.direct().is_ok() {
        return Writers::Unknown;
    }
    let set = |command: i32, argument: i32| {
        // SAFETY: both commands take an integer, and touch no memory.
        Errno::result(unsafe { libc::fcntl(file.file().as_raw_fd(), command, argument) })
    };
    let kind = if file.is_writable() { libc::F_WRLCK } else { libc::F_RDLCK };
    // An open during the lease signals its holder. SIGIO would end the process, and SIGURG is ignored.
    match set(F_SETSIG as i32, libc::SIGURG).and_then(|_| set(libc::F_SETLEASE, kind)) {
        Ok(_) => {
            // This fails only if the lease has gone already.
            let _ = set(libc::F_SETLEASE, libc::F_UNLCK);
            Writers::None
        }
        Err(Errno::EAGAIN) => Writers::Some,
        Err(_) => Writers::Unknown,
    }
}
