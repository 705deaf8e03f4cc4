//! Opening a file or block device, and refusing what is neither.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Seek, SeekFrom},
    mem,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::lock::Lock;
use crate::{Error, Result, error};

/// An open file or block device. Its length is taken once, and is never changed.
#[derive(Debug)]
pub struct Backing {
    path: PathBuf,
    file: File,
    direct: io::Result<File>,
    bytes: u64,
    block_shift: u32,
    writable: bool,
    is_device: bool,
    lock: Option<Lock>,
    /// The tick of the clock at which `touch` last set its times.
    pub(super) touched: AtomicU64,
}

/// What others can change of an open file.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub bytes: u64,
    pub has_name: bool,
}

impl Extent {
    pub fn of(mut file: &File) -> io::Result<Self> {
        // Asking for times, as `fstat` does, would have NFS write its cache back first, and have
        // local file systems log new times with the next write.
        let wanted = libc::STATX_TYPE | libc::STATX_SIZE | libc::STATX_NLINK;
        let Some(found) = statx(file, wanted) else {
            // Old container profiles forbid `statx`.
            let has_name = file.metadata()?.nlink() > 0;
            return Ok(Self { bytes: file.seek(SeekFrom::End(0))?, has_name });
        };
        if u32::from(found.stx_mode) & libc::S_IFMT == libc::S_IFBLK {
            // A device outlives its node. Every call names its own offset, so the seek disturbs none.
            return Ok(Self { bytes: file.seek(SeekFrom::End(0))?, has_name: true });
        }
        Ok(Self { bytes: found.stx_size, has_name: found.stx_nlink > 0 })
    }
}

fn statx(file: &File, wanted: u32) -> Option<libc::statx> {
    // SAFETY: all zeros is a valid `statx`, and the call writes nothing else.
    unsafe {
        let (mut found, flags) = (mem::zeroed(), libc::AT_EMPTY_PATH);
        (libc::statx(file.as_raw_fd(), c"".as_ptr(), flags, wanted, &mut found) == 0)
            .then_some(found)
    }
}

fn sector_bytes(device: &File) -> io::Result<u32> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: BLKSSZGET stores one int.
    match unsafe { libc::ioctl(device.as_raw_fd(), libc::BLKSSZGET, &mut bytes) } {
        0 => Ok(bytes as u32),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Backing {
    /// Opens `path`. To be written, it must have no other writer of ours, and a block device must not
    /// be mounted or held.
    pub fn open(path: &Path, writable: bool) -> Result<Self> {
        let mut backing = Self::open_unlocked(path, writable, None)?;
        if writable {
            backing.lock = Some(backing.take_lock(backing.writers())?);
        }
        Ok(backing)
    }

    /// The same beside any other writer. `length` is the one that it had before, if that is known.
    pub(super) fn open_unlocked(path: &Path, writable: bool, length: Option<u64>) -> Result<Self> {
        let name = path.display();
        let purpose = if writable { " for writing" } else { "" };
        let failed = |cause| {
            let error = Error::os(format!("cannot open {name}{purpose}"), cause);
            let is_node = path.as_os_str().as_encoded_bytes().starts_with(b"/dev/nvme");
            if !is_node || error.raw_os_error() != Some(libc::ENOENT) {
                return error;
            }
            error.with_help(
                "`nvm-ctl list` shows the drives; one that has left Linux's driver has no such node, \
                 and goes by its PCI address",
            )
        };
        // Looking first matters: opening a pipe blocks, and opening some devices has effects.
        let kind = fs::metadata(path).map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let what = match () {
                () if kind.is_dir() => "a directory",
                () if kind.is_char_device() => "a character device",
                () => "a pipe or socket",
            };
            return Err(error!(Invalid, "{name} is {what}, not a file or a block device"));
        }
        let mut options = OpenOptions::new();
        options.read(true).write(writable);
        let exclusive = if writable && kind.is_block_device() { libc::O_EXCL } else { 0 };
        let mut file = options.custom_flags(exclusive).open(path).map_err(|cause| {
            if cause.raw_os_error() != Some(libc::EBUSY) {
                return failed(cause);
            }
            error!(Invalid, "cannot write to {name}: it is mounted, or held by another user of it")
                .with_help("unmount it, or stop the swap, LVM, md or program that holds it")
        })?;
        let bytes = length.map_or_else(|| file.seek(SeekFrom::End(0)), Ok).map_err(failed)?;
        if bytes == 0 {
            return Err(error!(Invalid, "{name} is empty"));
        }
        let block = if kind.is_file() { 512 } else { sector_bytes(&file).map_err(failed)? };
        let mut backing = Self {
            path: path.into(),
            file,
            direct: Err(io::ErrorKind::Unsupported.into()),
            bytes,
            block_shift: block.ilog2(),
            writable,
            is_device: !kind.is_file(),
            lock: None,
            touched: AtomicU64::new(0),
        };
        backing.direct = backing.reopen(libc::O_DIRECT);
        Ok(backing)
    }

    fn take_lock<'a>(&self, files: impl Iterator<Item = &'a File>) -> Result<Lock> {
        Lock::take(files).ok_or_else(|| {
            let name = self.path.display();
            error!(Invalid, "cannot write to {name}: another writer has locked it").with_help(
                "close the other drive or program; if it has ended, its last writes are stuck in the \
                 file system, and the lock ends with them",
            )
        })
    }

    /// Lets another writer open the file.
    pub fn unlock(&self) {
        self.lock.iter().for_each(|lock| lock.release(self.writers()));
    }

    /// Keeps other writers out until this and every mapping that is made from it have gone.
    pub(super) fn lock_while_mapped(&self) -> Result<()> {
        self.take_lock([&self.file].into_iter()).map(drop)
    }

    /// Reading ahead of a row that misses would fill memory with rows that nobody wants.
    pub(super) fn read_no_page_ahead(&self) {
        // It is only advice.
        let _ = posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    }

    /// The descriptors that writes go through.
    fn writers(&self) -> impl Iterator<Item = &File> {
        [&self.file].into_iter().chain(&self.direct)
    }

    pub(super) fn extent(&self) -> io::Result<Extent> {
        Extent::of(&self.file)
    }

    /// What `O_DIRECT` needs offsets and lengths to be multiples of. Linux says so from 6.1.
    pub(super) fn direct_alignment(&self) -> u64 {
        let found = statx(&self.file, libc::STATX_DIOALIGN);
        u64::from(found.map_or(0, |found| found.stx_dio_offset_align)).max(1 << self.block_shift)
    }

    /// Another descriptor of the same file, with flags and read-ahead state of its own.
    pub(super) fn reopen(&self, flags: i32) -> io::Result<File> {
        let mut options = OpenOptions::new();
        let file = options.read(true).write(self.writable).custom_flags(flags).open(&self.path)?;
        if self.is_same(&file.metadata()?) {
            return Ok(file);
        }
        Err(io::Error::other("it was replaced while being opened"))
    }

    /// Whether `other` describes this very file or device, by whatever name.
    pub fn is_same(&self, other: &fs::Metadata) -> bool {
        self.file.metadata().is_ok_and(|own| {
            let devices = own.file_type().is_block_device() && other.file_type().is_block_device();
            (own.dev(), own.ino()) == (other.dev(), other.ino())
                || devices && own.rdev() == other.rdev()
        })
    }

    /// Reads the ordinary way, through the page cache. Past the end it gives zeros.
    pub fn read_padded(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        self.read_through(&self.file, offset, data)
    }

    /// The same through any descriptor of it.
    pub(super) fn read_through(&self, file: &File, offset: u64, data: &mut [u8]) -> Result<()> {
        let inside = self.bytes.saturating_sub(offset).min(data.len() as u64);
        let (inside, past) = data.split_at_mut(inside as usize);
        past.fill(0);
        file.read_exact_at(inside, offset).map_err(|cause| {
            let what = format!("cannot read {} at byte {offset}", self.path.display());
            match cause.kind() {
                io::ErrorKind::UnexpectedEof => error!(Os, "{what}: it has become shorter"),
                _ => Error::os(what, cause),
            }
        })
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is a block device.
    pub fn is_device(&self) -> bool {
        self.is_device
    }

    /// Its length.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// A block is 2^`block_shift` bytes: a device's sector, or 512 for a file.
    pub fn block_shift(&self) -> u32 {
        self.block_shift
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// The descriptor with `O_DIRECT`, or why there is none.
    pub(super) fn direct(&self) -> std::result::Result<&File, &io::Error> {
        self.direct.as_ref()
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.unlock();
    }
}
