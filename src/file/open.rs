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
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nix::{
    fcntl::{PosixFadviseAdvice, posix_fadvise},
    sys::{stat::futimens, statfs, time::TimeSpec},
    time::ClockId,
};

use super::lock::Lock;
use crate::{Error, Result, error};

/// An open file or block device. Its length is taken once, and is never changed.
#[derive(Debug)]
pub struct OpenFile {
    path: PathBuf,
    file: File,
    /// A descriptor with `O_DIRECT`, or why there is none.
    direct: io::Result<File>,
    /// A descriptor that does nothing but sync, where a write may take the news of a failed writeback.
    syncing: Option<File>,
    bytes: u64,
    block_shift: u32,
    writable: bool,
    is_device: bool,
    /// A file that never had a name, such as a memfd, cannot lose it.
    had_name: bool,
    file_system: FileSystem,
    lock: Option<Lock>,
    /// The tick of the clock at which `touch` last set the file's times.
    touched: AtomicU64,
}

/// Which descriptors a file is opened with.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OpenMode {
    pub writable: bool,
    /// Whether to open a second descriptor with `O_DIRECT`.
    pub direct: bool,
}

/// How a file system lets us learn of changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileSystem {
    /// Only this machine's kernel writes it, so inotify and leases know of every writer.
    Local,
    /// tmpfs. It is local, but a store through a mapping may leave a file's times as they are.
    Memory,
    /// overlayfs. It is local, but the first writer gets a copy that old mappings do not show.
    Overlay,
    /// NFS, FUSE and all others, where only a file's attributes tell.
    Other,
}

impl FileSystem {
    fn of(file: &File) -> Self {
        let Ok(found) = statfs::fstatfs(file) else { return Self::Other };
        match found.filesystem_type() {
            statfs::EXT4_SUPER_MAGIC
            | statfs::XFS_SUPER_MAGIC
            | statfs::BTRFS_SUPER_MAGIC
            | statfs::F2FS_SUPER_MAGIC => Self::Local,
            statfs::TMPFS_MAGIC => Self::Memory,
            statfs::OVERLAYFS_SUPER_MAGIC => Self::Overlay,
            _ => Self::Other,
        }
    }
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
        let Some(found) = statx(file, 0, wanted) else {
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

fn statx(file: &File, flags: i32, wanted: u32) -> Option<libc::statx> {
    // SAFETY: all zeros is a valid `statx`, and the call writes nothing else.
    unsafe {
        let (mut found, flags) = (mem::zeroed(), flags | libc::AT_EMPTY_PATH);
        (libc::statx(file.as_raw_fd(), c"".as_ptr(), flags, wanted, &mut found) == 0)
            .then_some(found)
    }
}

/// The time that Linux would give a file now.
fn current_tick() -> u64 {
    ClockId::CLOCK_REALTIME_COARSE.now().map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

fn sector_bytes(device: &File) -> io::Result<u32> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: BLKSSZGET stores one int.
    match unsafe { libc::ioctl(device.as_raw_fd(), libc::BLKSSZGET, &mut bytes) } {
        0 => Ok(bytes as u32),
        _ => Err(io::Error::last_os_error()),
    }
}

impl OpenFile {
    /// Opens for reading a file or block device that is not empty.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Self::open_as(path, OpenMode::default())?;
        if file.bytes == 0 {
            return Err(error!(Invalid, "{} is empty", path.display()));
        }
        Ok(file)
    }

    /// Opens `path`, and takes no lock. To be written, a block device must not be mounted or held.
    pub(super) fn open_as(path: &Path, mode: OpenMode) -> Result<Self> {
        let writable = mode.writable;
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
        let bytes = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let block = if kind.is_file() { 512 } else { sector_bytes(&file).map_err(failed)? };
        let mut opened = Self {
            path: path.into(),
            direct: Err(io::ErrorKind::Unsupported.into()),
            syncing: None,
            bytes,
            block_shift: block.ilog2(),
            writable,
            is_device: !kind.is_file(),
            had_name: Extent::of(&file).is_ok_and(|extent| extent.has_name),
            file_system: if kind.is_file() { FileSystem::of(&file) } else { FileSystem::Other },
            lock: None,
            touched: AtomicU64::new(0),
            file,
        };
        if mode.direct {
            opened.direct = opened.reopen(libc::O_DIRECT);
        }
        if writable && opened.file_system == FileSystem::Other {
            opened.syncing = opened.reopen(0).ok();
        }
        Ok(opened)
    }

    /// Opens this very file for reading, whatever has become of its name.
    pub(super) fn open_again(&self, mode: OpenMode) -> Result<Self> {
        let mut again = Self::open_as(&self.descriptor_path(), mode)?;
        again.path = self.path.clone();
        Ok(again.with_length(self.bytes))
    }

    /// Sets the length to one that the file had earlier.
    pub(super) fn with_length(mut self, bytes: u64) -> Self {
        self.bytes = bytes;
        self
    }

    /// Keeps other writers of ours out until this is unlocked or dropped.
    pub(super) fn lock(&mut self) -> Result<()> {
        self.lock = Some(self.take_lock(self.writers())?);
        Ok(())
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
    pub(super) fn unlock(&self) {
        if let Some(lock) = &self.lock {
            lock.release(self.writers());
        }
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

    /// Starts to read `length` bytes at `offset` into the page cache.
    pub(super) fn read_ahead(&self, offset: u64, length: u64) {
        let advice = PosixFadviseAdvice::POSIX_FADV_WILLNEED;
        // It is only advice.
        let _ = posix_fadvise(&self.file, offset as i64, length as i64, advice);
    }

    /// The descriptors that writes go through.
    fn writers(&self) -> impl Iterator<Item = &File> {
        [&self.file].into_iter().chain(&self.direct)
    }

    pub(super) fn extent(&self) -> io::Result<Extent> {
        Extent::of(&self.file)
    }

    /// Has a network file system fetch the file's attributes from its server.
    pub(super) fn refresh_attributes(&self) {
        statx(&self.file, libc::AT_STATX_FORCE_SYNC, libc::STATX_BASIC_STATS);
    }

    /// What `O_DIRECT` needs offsets and lengths to be multiples of. Linux says so from 6.1.
    pub(super) fn direct_alignment(&self) -> u64 {
        let found = statx(&self.file, 0, libc::STATX_DIOALIGN);
        u64::from(found.map_or(0, |found| found.stx_dio_offset_align)).max(1 << self.block_shift)
    }

    /// A path that leads to this file for as long as it is open here.
    pub(super) fn descriptor_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// Another descriptor of the same file, with flags and read-ahead state of its own.
    pub(super) fn reopen(&self, flags: i32) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(self.writable).custom_flags(flags).open(self.descriptor_path())
    }

    /// Whether `touch` has nothing to do in this tick of the clock.
    pub(super) fn is_touched(&self) -> bool {
        self.touched.load(Relaxed) == current_tick()
    }

    /// Sets the file's times as a write call does. A store to a page that is dirty already would not.
    pub(super) fn touch(&self) {
        let tick = current_tick();
        if self.touched.load(Relaxed) != tick && self.touched.swap(tick, Relaxed) != tick {
            // If this fails, the first store to each clean page still sets the times.
            let _ = futimens(&self.file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
        }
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

    /// Reads as `read_padded` does, through any descriptor of this file.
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

    /// The length that the file was opened with.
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

    pub(super) fn had_name(&self) -> bool {
        self.had_name
    }

    pub(super) fn file_system(&self) -> FileSystem {
        self.file_system
    }

    /// Whether it is a file of tmpfs, whose only copy is the page cache's.
    pub fn is_in_memory(&self) -> bool {
        self.file_system == FileSystem::Memory
    }

    /// The descriptor that syncs go through.
    pub(super) fn sync_descriptor(&self) -> &File {
        self.syncing.as_ref().unwrap_or(&self.file)
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// The descriptor with `O_DIRECT`, or why there is none.
    pub(super) fn direct(&self) -> std::result::Result<&File, &io::Error> {
        self.direct.as_ref()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.unlock();
    }
}
