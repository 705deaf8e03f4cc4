//! Opening a drive, and using it from the CPU.

use std::{ffi::OsStr, fmt, sync::Arc, time::Duration};

use cudarc::driver::CudaStream;

use super::{QueueOptions, Queues};
use crate::{
    Result,
    storage::{Handle, HandleOptions},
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
#[derive(Clone, Debug, Default)]
pub struct OpenOptions(HandleOptions);

impl OpenOptions {
    /// Read-only, namespace 1, and a timeout of 30 seconds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the drive may be written. Nothing asks before it overwrites data.
    pub fn write(&mut self, write: bool) -> &mut Self {
        self.0.writable = write;
        self
    }

    /// The id of the NVMe namespace. Files and `emu` have only 1.
    pub fn namespace(&mut self, id: u32) -> &mut Self {
        self.0.namespace = id;
        self
    }

    /// How long one command may take, from the CPU or from a kernel.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.0.timeout = timeout;
        self
    }

    /// Opens a drive, named as for [`Drive::open`].
    pub fn open(&self, name: impl AsRef<OsStr>) -> Result<Drive> {
        Handle::open(name.as_ref(), &self.0).map(Drive)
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
        Handle::open_all(names, &self.0).map(Drive)
    }
}

/// An NVMe drive, a file, a block device, or a stripe of them. It never changes size.
///
/// Threads may share it; their calls run one after another. In a forked child every call fails.
/// It closes when it and all [`Queues`] and [`Buffer`](crate::Buffer)s made from it are dropped.
pub struct Drive(Handle);

impl Drive {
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

    /// The bytes that it holds. A file's last block may be only partly among them.
    pub fn size(&self) -> u64 {
        self.0.bytes()
    }

    /// The bytes in a block, the unit in which kernels read: 512 for a file.
    pub fn block_size(&self) -> u64 {
        self.0.block_bytes()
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
        self.0.read(offset, data)
    }

    /// Writes all of `data` at byte `offset`. A block that it covers in part is read and written
    /// back whole, so no kernel may write that block meanwhile.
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
        self.0.write(offset, data)
    }

    /// Moves the writes that have ended to stable storage. Closing does so too, but cannot tell you
    /// of a failure.
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }

    /// Makes queues for kernels on `stream`, in its context. [`QueueOptions`] has the choices.
    pub fn queues(&self, stream: &Arc<CudaStream>) -> Result<Queues> {
        QueueOptions::new().create(self, stream)
    }

    pub(super) fn handle(&self) -> &Handle {
        &self.0
    }
}

impl fmt::Debug for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drive").field("name", &self.0.name()).field("size", &self.size()).finish()
    }
}
