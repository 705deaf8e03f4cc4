//! What the library opens: a drive, or files that get a controller only when a command needs one.

use std::{
    ops::Range,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::{
    Bounds, ExtentMap, HostIo, Rows, Selection, Striping, Target, Volume, VolumeOptions,
    connect::FileDrive,
};
use crate::{
    Result, error,
    file::{self, FilePart, FileSet, FileSpace, LocateInStripe, Reads, Served, Version, Writes},
    nvme::spec::FLUSH_TIMEOUTS,
    wait,
};

/// A store dirties all of its folio, which may have 2 MiB. So one run that is smaller than this takes a write
/// call instead.
const LEAST_STORED_BYTES: u64 = 32 << 10;

/// One space of bytes. The CPU reads and writes files directly, and any other drive by commands.
pub struct Storage {
    name: String,
    bytes: u64,
    block_shift: u32,
    is_writable: bool,
    timeout: Duration,
    /// The members, if they are files.
    files: Option<Arc<FileSpace>>,
    striping: Option<Striping>,
    on_drive: Option<Result<Arc<dyn ExtentMap>>>,
    /// The CPU's queue, once a command has needed it.
    host_io: Mutex<Option<HostIo>>,
    volume: OnceLock<Volume>,
    /// What makes the volume, if that was left for later. The lock is held while it is made.
    unstarted: Option<Mutex<(FileDrive, VolumeOptions)>>,
}

impl Storage {
    /// Opens `target`. One command, or one call to the file system, may take `timeout`.
    pub fn open(target: &Target, options: &VolumeOptions, timeout: Duration) -> Result<Self> {
        if let Target::Path(path) = target {
            return Self::of_files(FileSet::open(path, options.for_files())?, options, timeout);
        }
        let storage = Self::of_volume(Volume::open(target, options)?, timeout);
        if storage.files.is_none() {
            // The CPU's queue is made now, before GPUs take all that the drive has.
            drop(storage.host_io()?);
        }
        Ok(storage)
    }

    /// Opens parts of files, and returns the offset of each.
    pub fn join(
        parts: &[FilePart],
        options: &VolumeOptions,
        timeout: Duration,
    ) -> Result<(Self, Vec<u64>)> {
        let (files, starts) = FileSet::join(parts, options.for_files())?;
        Ok((Self::of_files(files, options, timeout)?, starts))
    }

    /// Opens whole files, each straight after the one before, and returns the offset of each.
    pub fn concat(
        paths: &[PathBuf],
        options: &VolumeOptions,
        timeout: Duration,
    ) -> Result<(Self, Vec<u64>)> {
        let (files, starts) = FileSet::concat(paths, options.for_files())?;
        Ok((Self::of_files(files, options, timeout)?, starts))
    }

    /// The storage of a file set.
    pub fn of_files(
        files: Arc<FileSet>,
        options: &VolumeOptions,
        timeout: Duration,
    ) -> Result<Self> {
        if options.namespace != VolumeOptions::default().namespace {
            let (name, id) = (files.name(), options.namespace);
            return Err(error!(Invalid, "{name} has no active namespace {id}")
                .with_help("a file has only 1"));
        }
        let drive = FileDrive::new(files.clone(), options, 1);
        Ok(Self {
            name: files.name().into(),
            bytes: files.bytes(),
            block_shift: drive.block_shift(),
            is_writable: files.is_writable(),
            timeout,
            files: Some(Arc::new(FileSpace::new(vec![files.clone()], files.bytes(), None))),
            striping: None,
            on_drive: drive.on_drive.clone(),
            host_io: Mutex::default(),
            volume: OnceLock::new(),
            unstarted: Some(Mutex::new((drive, options.clone()))),
        })
    }

    /// The storage of a volume that is open already.
    pub fn of_volume(volume: Volume, timeout: Duration) -> Self {
        let members: Vec<_> = volume.file_sets().cloned().collect();
        let stripe =
            volume.striping().map(|it| Box::new(move |at| it.locate(at)) as LocateInStripe);
        let has_files = !members.is_empty();
        Self {
            name: volume.name().into(),
            bytes: volume.bytes(),
            block_shift: volume.block_shift(),
            is_writable: volume.is_writable(),
            timeout,
            files: has_files.then(|| Arc::new(FileSpace::new(members, volume.bytes(), stripe))),
            striping: volume.striping(),
            on_drive: volume.on_drive(),
            host_io: Mutex::default(),
            volume: volume.into(),
            unstarted: None,
        }
    }

    /// The volume that commands go to. The first call gives files their controller.
    pub fn volume(&self) -> Result<&Volume> {
        if let Some(volume) = self.volume.get() {
            return Ok(volume);
        }
        let unstarted = self.unstarted.as_ref().expect("there is a volume, or a way to make it");
        let (drive, options) = &*wait::lock(unstarted)?;
        if self.volume.get().is_none() {
            let _ = self.volume.set(drive.connect()?.start(options)?.into());
        }
        Ok(self.volume.get().expect("it has just been made"))
    }

    /// The CPU's queue on the volume.
    pub fn host_io(&self) -> Result<MappedMutexGuard<'_, HostIo>> {
        let mut host_io = wait::lock(&self.host_io)?;
        if host_io.is_none() {
            *host_io = Some(HostIo::new(self.volume()?, self.timeout)?);
        }
        Ok(MutexGuard::map(host_io, |made| made.as_mut().expect("it has just been made")))
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes that it holds.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The storage's size, for checking ranges.
    pub fn bounds(&self) -> Bounds<'_> {
        Bounds { name: &self.name, bytes: self.bytes }
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> u64 {
        1 << self.block_shift
    }

    /// Whether it was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// How long one command, or one call to the file system, may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The file set of each member, if the members are files.
    pub fn file_sets(&self) -> &[Arc<FileSet>] {
        self.files.as_ref().map_or(&[], |files| files.members())
    }

    /// Its bytes, if the members are files.
    pub fn files(&self) -> Option<&Arc<FileSpace>> {
        self.files.as_ref()
    }

    /// The file set, if the storage is one and no stripe.
    pub fn only_file_set(&self) -> Option<&Arc<FileSet>> {
        self.file_sets().first().filter(|_| self.striping.is_none())
    }

    /// If it has files on an exported drive: their blocks there, or why a GPU cannot read those.
    pub fn on_drive(&self) -> Option<&Result<Arc<dyn ExtentMap>>> {
        self.on_drive.as_ref()
    }

    /// The version of its files. It is an error if joined files no longer have their layout.
    pub fn version(&self) -> Result<Version> {
        self.file_sets()
            .iter()
            .try_fold(Version::default(), |all, files| Ok(all.and(files.version()?)))
    }

    /// The version of its files, whatever has become of their layout.
    pub fn unverified_version(&self) -> Version {
        self.file_sets()
            .iter()
            .map(|files| files.unverified_version())
            .fold(Version::default(), Version::and)
    }

    /// Reads rows or ranges into host memory, many at once. If any range is out of bounds, none is read.
    ///
    /// # Safety
    /// The selection's integers must be readable, and each place writable.
    pub unsafe fn gather(&self, selection: &Selection) -> Result<Served> {
        let Some(files) = &self.files else {
            // SAFETY: the caller's promise.
            let fetched = unsafe { self.host_io()?.gather(selection) }?;
            return Ok(Served { cached: 0, fetched });
        };
        let mut reads = Reads::new(files, self.timeout);
        // SAFETY: the caller's promise, and `reads` does not outlive this call.
        unsafe { selection.runs_to_read(self.bytes, |runs| reads.add(runs)) }?;
        reads.finish()
    }

    /// Fills `data` from byte `offset`.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let row = Rows::one(offset, data.len() as u64);
        row.check(self.bounds())?;
        // SAFETY: the selection has no indices, and its memory is `data`.
        unsafe { self.gather(&Selection::first(&row, data.as_mut_ptr() as u64)) }.map(drop)
    }

    /// Writes rows or ranges from host memory, with the result of writing them in order. They lie among
    /// `bytes`, which [`Selection::survey`] has found.
    ///
    /// # Safety
    /// The selection's integers and each place must be readable.
    pub unsafe fn scatter(&self, selection: &Selection, bytes: &Range<u64>) -> Result<()> {
        let Some(files) = &self.files else {
            // SAFETY: the caller's promise.
            return unsafe { self.host_io()?.scatter(selection) };
        };
        let may_store = selection.count() > 1 || bytes.end - bytes.start >= LEAST_STORED_BYTES;
        let mut writes = Writes::new(files, self.timeout, may_store)?;
        // SAFETY: the caller's promise.
        unsafe { selection.runs_to_write(self.bytes, |runs| writes.add(runs)) }?;
        writes.finish()
    }

    /// Moves completed writes to stable storage, on every member even after one has failed to.
    pub fn flush(&self) -> Result<()> {
        if self.files.is_none() {
            return self.host_io()?.flush();
        }
        let flush = |files| file::flush(files, self.timeout * FLUSH_TIMEOUTS);
        self.file_sets().iter().map(flush).fold(Ok(()), Result::and)
    }
}
