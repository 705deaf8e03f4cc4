//! Opening a drive, and using it from the CPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{Item, handle::Handle};
use crate::{
    Result,
    engine::{
        batch::TableState,
        info::Info,
        memory::{Gpu, Input, Output},
        open_drive::{Batch, OpenDrive},
        source::{GpuOptions, Source},
    },
    error,
    file::{FilePart, PageCache},
    nvme::volume::{Rows, Storage, Target, VolumeOptions},
    queue::Path,
    units,
};

/// How to open a [`Drive`].
///
/// ```
/// use std::time::Duration;
///
/// let drive = nvm_gpu::OpenOptions::new().timeout(Duration::from_secs(5)).open("emu:block=4K")?;
/// assert_eq!(drive.block_size(), 4096);
/// # Ok::<(), nvm_gpu::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OpenOptions {
    writable: bool,
    namespace: u32,
    pub(super) timeout: Duration,
    threads: Option<usize>,
    path: Option<Path>,
    page_cache: PageCache,
    pin: Option<u64>,
    in_flight: Option<u32>,
}

impl Default for OpenOptions {
    /// The timeout is Linux's own for NVMe.
    fn default() -> Self {
        Self {
            writable: false,
            namespace: 1,
            timeout: Duration::from_secs(30),
            threads: None,
            path: None,
            page_cache: PageCache::default(),
            pin: None,
            in_flight: None,
        }
    }
}

impl OpenOptions {
    /// The most drives in a stripe.
    pub const MOST_MEMBERS: usize = crate::nvme::volume::MOST_MEMBERS;

    /// Read-only, namespace 1, and a timeout of 30 seconds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the drive may be written. Nothing asks before it overwrites data.
    pub fn write(&mut self, write: bool) -> &mut Self {
        self.writable = write;
        self
    }

    /// The id of the NVMe namespace. Files and `emu` have only 1.
    pub fn namespace(&mut self, id: u32) -> &mut Self {
        self.namespace = id;
        self
    }

    /// How long one command may take, from the CPU or from a kernel. A flush gets 30 times that.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = timeout;
        self
    }

    /// The most CPU threads that serve GPUs with a file or `emu`. Otherwise `NVM_THREADS` says, or
    /// it is one fewer than the CPUs.
    pub fn threads(&mut self, threads: usize) -> &mut Self {
        self.threads = Some(threads);
        self
    }

    /// Requires this data path. It is the default for gathers and new queues.
    pub fn path(&mut self, path: Path) -> &mut Self {
        self.path = Some(path);
        self
    }

    /// What reading a file adds to the page cache.
    pub fn page_cache(&mut self, policy: PageCache) -> &mut Self {
        self.page_cache = policy;
        self
    }

    /// The most bytes of a file's page cache to pin for GPUs, which then read them with no command.
    /// Linux cannot reclaim pinned pages, so nothing is pinned unless this or `NVM_PIN` asks for it.
    pub fn pin(&mut self, bytes: u64) -> &mut Self {
        self.pin = Some(bytes);
        self
    }

    /// The most commands that one set of GPU queues keeps in flight on a drive, or on each member of a
    /// stripe. Otherwise it is 512 on a PCIe drive, and files have no limit.
    pub fn in_flight(&mut self, commands: u32) -> &mut Self {
        self.in_flight = Some(commands);
        self
    }

    /// Opens a drive, named as for [`Drive::open`].
    pub fn open(&self, name: impl AsRef<OsStr>) -> Result<Drive> {
        self.open_stripe(&[name])
    }

    /// Opens a stripe: one address space that gives each of `names` 128 KiB in turn. Stored data
    /// depends on their order. A single name opens that drive as it is.
    ///
    /// ```
    /// let drive = nvm_gpu::OpenOptions::new().open_stripe(&["emu:size=1M", "emu:size=3M"])?;
    /// assert_eq!(drive.size(), 2 << 20);
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn open_stripe(&self, names: &[impl AsRef<OsStr>]) -> Result<Drive> {
        let target = Target::parse_all(names)?;
        let names = target.members().iter().zip(names);
        let names = names.map(|(one, name)| one.lasting_name(name.as_ref())).collect();
        Ok(Drive::new(self.open_target(&target)?, names, self))
    }

    /// Opens parts of files as one drive, and returns the offset of each there. Each file takes whole
    /// pages of it, so zeros or the file's other bytes may lie between two parts.
    ///
    /// There may be 25,000. Of more than 32, few are open at a time, and those that are written must keep
    /// their names.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// let paths = ["a", "b"].map(|name| directory.path().join(name));
    /// std::fs::write(&paths[0], "..onetwo")?;
    /// std::fs::write(&paths[1], "six")?;
    /// let parts = [nvm_gpu::FilePart::new(&paths[0], 2..8), nvm_gpu::FilePart::new(&paths[1], 0..3)];
    /// let (drive, offsets) = nvm_gpu::OpenOptions::new().join(&parts)?;
    /// let table = nvm_gpu::TableOptions::new(3).shard(offsets[0], 2).shard(offsets[1], 1).open(&drive)?;
    /// let mut rows = [0u8; 6];
    /// table.gather_host(&[2, 1], &mut rows)?;
    /// assert_eq!(&rows, b"sixtwo");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn join(&self, parts: &[FilePart]) -> Result<(Drive, Vec<u64>)> {
        let (volume, gpu) = self.resolve()?;
        let (storage, offsets) = Storage::join(parts, &volume, self.timeout)?;
        Ok((Drive::new(OpenDrive::new(Source::new(storage, gpu)), Arc::default(), self), offsets))
    }

    /// Opens whole files as one drive, each straight after the one before. [`Drive::starts`] has the offset
    /// of each, and a range may span several.
    ///
    /// The limits are those of [`OpenOptions::join`]. The files can be pinned only if all but the last have a
    /// whole number of pages.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// let paths = ["a", "b"].map(|name| directory.path().join(name));
    /// std::fs::write(&paths[0], "one")?;
    /// std::fs::write(&paths[1], "two")?;
    /// let (drive, mut text) = (nvm_gpu::OpenOptions::new().concat(&paths)?, [0; 4]);
    /// assert_eq!((drive.starts(), drive.size()), (&[0, 3][..], 6));
    /// drive.read_at(&mut text, 1)?;
    /// assert_eq!(&text, b"netw");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn concat(&self, paths: &[impl AsRef<std::path::Path>]) -> Result<Drive> {
        if paths.is_empty() {
            return Err(error!(Usage, "the list of files is empty"));
        }
        let (volume, gpu) = self.resolve()?;
        let paths: Vec<_> = paths.iter().map(|path| path.as_ref().to_owned()).collect();
        let (storage, starts) = Storage::concat(&paths, &volume, self.timeout)?;
        let drive = Drive::new(OpenDrive::new(Source::new(storage, gpu)), Arc::default(), self);
        Ok(Drive { starts: starts.into(), ..drive })
    }

    pub(super) fn open_target(&self, target: &Target) -> Result<OpenDrive> {
        let (volume, gpu) = self.resolve()?;
        Ok(OpenDrive::new(Source::new(Storage::open(target, &volume, self.timeout)?, gpu)))
    }

    pub(super) fn thread_count(&self) -> Result<usize> {
        match or_variable(self.threads.map(|it| it as u64), "NVM_THREADS")? {
            Some(0) => Err(error!(Usage, "the number of threads must not be zero")),
            threads => {
                Ok(threads.map_or_else(|| VolumeOptions::default().threads, |it| it as usize))
            }
        }
    }

    /// Checks the options, and fills in what the environment says.
    fn resolve(&self) -> Result<(VolumeOptions, GpuOptions)> {
        let Self { writable, namespace, timeout, path, page_cache, in_flight, .. } = *self;
        if timeout.is_zero() || timeout > Duration::from_secs(u32::MAX.into()) {
            return Err(error!(Usage, "the timeout must be above 0 and below 2^32 seconds"));
        }
        let (threads, usual) = (self.thread_count()?, VolumeOptions::default());
        let pin = or_variable(self.pin, "NVM_PIN")?;
        if in_flight == Some(0) {
            return Err(error!(Usage, "the number of commands in flight must not be zero"));
        }
        let from_drive = path.map(|path| path == Path::Direct);
        let volume =
            VolumeOptions { namespace, writable, page_cache, threads, from_drive, ..usual };
        let threads = volume.polling_threads();
        Ok((volume, GpuOptions { path, pin_bytes: pin.unwrap_or(0), in_flight, threads }))
    }
}

/// `given`, or else the size that an environment variable holds.
fn or_variable(given: Option<u64>, name: &str) -> Result<Option<u64>> {
    let text = env::var_os(name).filter(|text| given.is_none() && !text.is_empty());
    let size = text.map(|text| units::parse_size(text.to_string_lossy().trim()));
    Ok(given.or(size.transpose().map_err(|error| error.context(name))?))
}

/// An NVMe drive, a file, a block device, a stripe of them, or joined files. Only
/// [`Drive::resize`] changes its size.
///
/// Threads may share it, and clones are the same drive. In a forked child every call fails. It closes
/// at [`Drive::close`], or when it and all that was made from it are dropped.
#[derive(Clone)]
pub struct Drive {
    pub(super) shared: Arc<Handle<OpenDrive>>,
    names: Arc<[OsString]>,
    starts: Arc<[u64]>,
    pub(super) size: Arc<AtomicU64>,
    block_size: u64,
    pub(super) options: Arc<OpenOptions>,
}

impl Drive {
    fn new(open: OpenDrive, names: Arc<[OsString]>, options: &OpenOptions) -> Self {
        let (size, block_size) = (open.storage().bytes(), open.storage().block_bytes());
        let shared = Arc::new(Handle::new(open, "the drive is closed"));
        Self {
            shared,
            names,
            starts: Arc::new([0]),
            size: Arc::new(size.into()),
            block_size,
            options: Arc::new(options.clone()),
        }
    }

    /// Opens a drive for reading.
    ///
    /// | `name` | What it is |
    /// |---|---|
    /// | `/dev/libnvm0`, `0000:05:00.0` | A PCIe drive that the helper module or `vfio-pci` holds |
    /// | `stripe:FILE` | The stripe whose manifest `nvm-ctl stripe` saved there |
    /// | any other path | A file or a block device |
    /// | `emu`, `emu:size=1G,latency=80us` | A drive in memory, filled with a test pattern |
    ///
    /// ```
    /// let error = nvm_gpu::Drive::open("/no/such/file").unwrap_err();
    /// assert_eq!(error.to_string(), "cannot open /no/such/file: No such file or directory");
    /// ```
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self> {
        OpenOptions::new().open(name)
    }

    /// [`OpenOptions::concat`] with the usual options.
    pub fn concat(paths: &[impl AsRef<std::path::Path>]) -> Result<Self> {
        OpenOptions::new().concat(paths)
    }

    /// The offset of each file of [`Drive::concat`]. Any other drive has one start, which is 0.
    pub fn starts(&self) -> &[u64] {
        &self.starts
    }

    /// The bytes that it holds. A file's last block may be only partly among them.
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// The bytes in a block, the unit in which kernels read: 512 for a file.
    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    /// The names that open it again from any working directory: one, or a stripe's. Joined files have
    /// none.
    pub fn names(&self) -> &[OsString] {
        &self.names
    }

    /// The path of the queues that were last made on it, why it was chosen, and any warnings.
    pub fn info(&self) -> Result<Info> {
        Ok(self.shared.get()?.source.info(None))
    }

    /// An error if it is closed, or if this process is a fork of the one that opened it.
    pub fn ensure_open(&self) -> Result<()> {
        self.shared.get().map(drop)
    }

    /// In a forked child: opens what the parent has open for reading, whatever has become of its names. It
    /// fails if that cannot be done.
    #[doc(hidden)]
    pub fn open_in_child(&self) -> Result<Self> {
        let parent = self.shared.inherited().ok_or_else(|| error!(Usage, "the drive is closed"))?;
        let (storage, options) = (parent.storage(), &*self.options);
        let (volume, gpu) = options.resolve()?;
        let own = match storage.only_file_set() {
            Some(files) => Storage::of_files(files.open_again()?, &volume, options.timeout)?,
            None => Storage::open(&Target::parse_all(&self.names)?, &volume, options.timeout)?,
        };
        if !own
            .file_sets()
            .iter()
            .zip(storage.file_sets())
            .all(|(own, parents)| own.has_same_files(parents))
        {
            return Err(error!(
                Invalid,
                "a member of {} has been replaced since it was opened",
                storage.name()
            ));
        }
        let drive = Self::new(OpenDrive::new(Source::new(own, gpu)), self.names.clone(), options);
        Ok(Self { starts: self.starts.clone(), ..drive })
    }

    /// Fills all of `data` from byte `offset`. Neither needs any alignment.
    ///
    /// ```
    /// let drive = nvm_gpu::Drive::open("emu:size=1M")?;
    /// let mut word = [0; 8];
    /// drive.read_at(&mut word, 4000)?;
    /// // Each word of the test pattern holds its own offset, plus one.
    /// assert_eq!(u64::from_le_bytes(word), 4001);
    /// assert!(drive.read_at(&mut word, drive.size() - 7).is_err());
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn read_at(&self, data: &mut [u8], offset: u64) -> Result<()> {
        // SAFETY: the output is `data`.
        unsafe { self.read_raw(Output::host(data.as_mut_ptr() as u64), data.len() as u64, offset) }
    }

    /// Fills all of `out`, in GPU memory, from byte `offset`. The read comes after the work on
    /// `stream`, and has ended when this returns.
    pub fn read_to_device<T: Item>(
        &self,
        stream: &CudaStream,
        out: &mut impl DevicePtrMut<T>,
        offset: u64,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), bytes) = (Gpu::of(stream)?, out.num_bytes() as u64);
        let (address, _use) = out.device_ptr_mut(stream);
        // SAFETY: the output is `out`, which cudarc keeps for the work that `_use` records.
        unsafe { self.read_raw(Output::device(gpu, handle, address), bytes, offset) }
    }

    /// Reads `bytes` from byte `offset` into any memory, and waits for them.
    ///
    /// # Safety
    /// The output must have room for them, and its stream must be live. If the call is interrupted,
    /// GPU memory may be written until the output's owner is dropped.
    pub unsafe fn read_raw(&self, out: Output, bytes: u64, offset: u64) -> Result<()> {
        let table = TableState::of_range(Rows::one(offset, bytes));
        // SAFETY: the caller's promise.
        unsafe { self.shared.get()?.read(&table, Batch::First, out, true) }
    }

    /// Writes all of `data` at byte `offset`. A block that it covers in part is read and written
    /// back whole, so no kernel of yours may write that block meanwhile.
    ///
    /// ```
    /// let drive = nvm_gpu::OpenOptions::new().write(true).open("emu")?;
    /// drive.write_at(b"hello", 510)?;
    /// drive.flush()?;
    /// let mut text = [0; 5];
    /// drive.read_at(&mut text, 510)?;
    /// assert_eq!(&text, b"hello");
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<()> {
        // SAFETY: the input is `data`.
        unsafe { self.write_raw(Input::host(data.as_ptr() as u64), data.len() as u64, offset) }
    }

    /// Writes all of `data`, in GPU memory, at byte `offset`. The write comes after the work on `stream`, and has ended when this
    /// returns.
    pub fn write_from_device<T: Item>(
        &self,
        stream: &CudaStream,
        data: &impl DevicePtr<T>,
        offset: u64,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), (address, _use)) = (Gpu::of(stream)?, data.device_ptr(stream));
        // SAFETY: the input is `data`, which cudarc keeps for the work that `_use` records.
        unsafe {
            self.write_raw(Input::device(gpu, handle, address), data.num_bytes() as u64, offset)
        }
    }

    /// Writes `bytes` from any memory at byte `offset`, and waits for them.
    ///
    /// # Safety
    /// The input must have that many, and its stream must be live. If the call is interrupted, GPU
    /// memory may be read until the input's owner is dropped.
    pub unsafe fn write_raw(&self, data: Input, bytes: u64, offset: u64) -> Result<()> {
        let table = TableState::of_range(Rows::one(offset, bytes));
        // SAFETY: the caller's promise.
        unsafe { self.shared.get()?.write(&table, Batch::First, data, true) }
    }

    /// Waits for unchecked writes, and moves all that have ended to stable storage. It also returns the
    /// pending failure of a batch of ranges, or of any write that no call has returned. Dropping the drive
    /// flushes too, but can only print a failure.
    pub fn flush(&self) -> Result<()> {
        let drive = self.shared.get()?;
        drive.flush(&drive.whole)
    }

    /// Waits for its tables' unchecked gathers, flushes it if it is writable, and returns the first
    /// failure of either. Its tables can then only be closed. [`Queues`](crate::Queues) and their
    /// buffers keep the drive open for themselves. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        self.shared.close(OpenDrive::close)
    }
}

impl fmt::Debug for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drive").field("names", &self.names).field("size", &self.size()).finish()
    }
}
