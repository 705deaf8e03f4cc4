//! The ways to read a file: which of them work, and which were used.

use std::{
    fmt, io,
    os::fd::AsRawFd,
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use io_uring::IoUring;

use super::{Action, OpenFile};
use crate::{
    Error, Result, error,
    nvme::{
        dma::{HostMemory, Length},
        spec::PAGE,
    },
};

/// How a file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// Chosen for each command.
    #[default]
    Auto,
    /// Copies from a mapping. It never writes: writes go as with `Pread`.
    Mmap,
    /// io_uring with `O_DIRECT`.
    IoUring,
    /// Plain reads and writes on as many threads as there are commands.
    Pread,
}

impl Engine {
    const ALL: [Self; 4] = [Self::Auto, Self::Mmap, Self::IoUring, Self::Pread];
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Mmap => "mmap",
            Self::IoUring => "io_uring",
            Self::Pread => "pread",
        })
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found =
            Self::ALL.into_iter().find(|engine| engine.to_string() == text.replace('-', "_"));
        found.ok_or_else(|| error!(Usage, "the engines are auto, mmap, io_uring and pread"))
    }
}

/// Which engines have moved a set's data, for the tools' reports.
#[derive(Default)]
pub struct Usage {
    /// By their place in [`Engine::ALL`].
    engines: [AtomicBool; 4],
    buffered_read: AtomicBool,
    buffered_write: AtomicBool,
}

/// Every worker reads these flags for every request, so each is written only once.
fn raise(flag: &AtomicBool) -> bool {
    !flag.load(Relaxed) && !flag.swap(true, Relaxed)
}

impl Usage {
    /// Records that `engine` has moved data, and returns whether that is news.
    pub(super) fn note(&self, engine: Engine) -> bool {
        raise(&self.engines[engine as usize])
    }

    /// Records that a call has gone through the page cache.
    pub(super) fn note_buffered(&self, action: Action) {
        raise(if action == Action::Read { &self.buffered_read } else { &self.buffered_write });
    }

    fn flags(&self) -> impl Iterator<Item = &AtomicBool> {
        self.engines.iter().chain([&self.buffered_read, &self.buffered_write])
    }

    /// Starts afresh, so that the other calls tell of what follows alone.
    pub fn forget(&self) {
        self.flags().for_each(|flag| flag.store(false, Relaxed));
    }

    /// Whether any engine has moved data.
    pub fn has_moved_data(&self) -> bool {
        self.flags().any(|flag| flag.load(Relaxed))
    }

    /// Whether a read has gone through the page cache.
    pub fn has_buffered_reads(&self) -> bool {
        self.buffered_read.load(Relaxed) || self.engines[Engine::Mmap as usize].load(Relaxed)
    }

    /// Whether a write has gone through the page cache.
    pub fn has_buffered_writes(&self) -> bool {
        self.buffered_write.load(Relaxed)
    }

    /// The engines that have moved data.
    pub(super) fn engines(&self) -> impl Iterator<Item = Engine> {
        Engine::ALL.into_iter().filter(|&engine| self.engines[engine as usize].load(Relaxed))
    }
}

/// Checks that `O_DIRECT` works on `file`. Some file systems refuse it only when it is used.
pub(super) fn probe_direct(file: &OpenFile) -> Result<()> {
    let direct = file.direct().map_err(|cause| error!(Os, "O_DIRECT is refused: {cause}"))?;
    let page = HostMemory::anonymous(Length(PAGE).padded(PAGE)?)?;
    // SAFETY: the page is ours and that large.
    let read =
        unsafe { libc::pread(direct.as_raw_fd(), page.pointer(0, PAGE).cast(), PAGE as _, 0) };
    if read < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL) {
        return Err(error!(Unsupported, "its file system refuses O_DIRECT reads"));
    }
    Ok(())
}

/// Checks that this process may use io_uring.
pub(super) fn probe_uring() -> Result<()> {
    let entered = IoUring::new(1).and_then(|ring| ring.submit());
    entered.map(drop).map_err(|cause| Error::os("io_uring is refused", cause))
}
