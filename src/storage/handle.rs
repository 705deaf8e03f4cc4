//! A drive as programs hold it, whatever their language.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsStr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Drive, DriveOptions, Interrupted, Launcher, ProcessBound, Rows, Selection, Stream, Target,
    array::{Claims, Lender, sys::nvm_array_counts},
    gather::Gatherer,
};
use crate::{
    Result,
    dma::Guard,
    error,
    gpu::{Device, Path, QueueOptions, StreamHandle},
};

/// The CPU's buffer: a command of the largest block for each of its ids.
const CPU_BUFFER: u64 = 2 << 20;

/// How a program opens a drive.
#[derive(Clone, Copy, Debug)]
pub struct HandleOptions {
    /// Whether it may be written.
    pub writable: bool,
    /// The namespace id.
    pub namespace: u32,
    /// How long a command may take.
    pub timeout: Duration,
}

impl Default for HandleOptions {
    /// The timeout is Linux's own for NVMe.
    fn default() -> Self {
        Self { writable: false, namespace: 1, timeout: Duration::from_secs(30) }
    }
}

/// What a program expects of its kernels' requests.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The path, or the best that works.
    pub path: Option<Path>,
    /// How many will be in flight at once.
    pub requests: u64,
    /// The size of a usual one.
    pub request_bytes: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self { path: None, requests: 16384, request_bytes: 4096 }
    }
}

/// By the device's index, the size of the slots, and the id of the cache.
type Gatherers = BTreeMap<(Option<u32>, u64, Option<u64>), Gatherer>;

struct Parts {
    gatherers: Mutex<Gatherers>,
    cpu: Mutex<Stream>,
    claims: Arc<Claims>,
    drive: Drive,
}

/// An open drive, its CPU queue, and the queues that our own kernels use. Any thread may use it.
pub struct Handle {
    parts: ProcessBound<Parts>,
    timeout: Duration,
    name: String,
    bytes: u64,
    block_bytes: u64,
}

impl Handle {
    /// Opens what a `--ctrl` string names.
    pub fn open(name: &OsStr, options: &HandleOptions) -> Result<Self> {
        Self::open_all(&[name], options)
    }

    /// Opens one such drive, or a stripe of several.
    pub fn open_all(names: &[impl AsRef<OsStr>], options: &HandleOptions) -> Result<Self> {
        let HandleOptions { writable, namespace, timeout } = *options;
        if timeout.is_zero() || timeout > Duration::from_secs(u32::MAX.into()) {
            return Err(error!(Usage, "the timeout must be above 0 and below 2^32 seconds"));
        }
        let target = Target::parse_all(names)?;
        if target.needs_gpu() {
            return Err(error!(Usage, "emu-gpu is only for nvm-gpu's own benchmarks and tests")
                .with_help("its resident kernel would block your program's CUDA calls; use emu"));
        }
        let drive =
            Drive::open(&target, &DriveOptions { namespace, writable, ..Default::default() })?;
        let cpu = Mutex::new(Stream::new(&drive, CPU_BUFFER, timeout)?);
        let claims = Claims::new(&drive);
        Ok(Self {
            timeout,
            name: drive.name().into(),
            bytes: drive.bytes(),
            block_bytes: drive.namespace().block_bytes(),
            parts: ProcessBound::new(Parts { gatherers: Mutex::default(), cpu, claims, drive }),
        })
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes that it holds.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> u64 {
        self.block_bytes
    }

    /// The drive, or an error after a fork.
    pub fn drive(&self) -> Result<&Drive> {
        Ok(&self.parts.get()?.drive)
    }

    /// Fills `data` from byte `offset`.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let selection = Selection::range(offset, data.len() as u64, data.as_mut_ptr() as u64);
        // SAFETY: it has no indices, and its output is `data`.
        unsafe { self.gather_on_cpu(&selection, &mut || false) }
    }

    /// Writes `data` at byte `offset`.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let parts = self.parts.get()?;
        parts.claims.check_write(offset, data.len() as u64)?;
        let _writing = parts.claims.writing();
        parts.cpu.lock().write(offset, data)
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&self) -> Result<()> {
        self.parts.get()?.cpu.lock().flush()
    }

    /// What closing would do in silence, with its result.
    pub fn flush_if_writable(&self) -> Result<()> {
        if self.drive()?.namespace().is_writable() { self.flush() } else { Ok(()) }
    }

    /// Makes queues for a program's own kernels.
    pub fn launcher(&self, device: &Arc<dyn Device>, load: &Load) -> Result<Lender> {
        let Load { path, requests, request_bytes } = *load;
        if requests == 0 || request_bytes == 0 {
            return Err(error!(Usage, "the number of requests and their size must not be zero"));
        }
        let timeout = self.timeout;
        let options =
            QueueOptions { path, threads: requests, request_bytes, timeout, ..Default::default() };
        Ok(Lender::new(Launcher::open(device, self.drive()?, &options)?, &self.parts.get()?.claims))
    }

    /// Gathers rows into host memory, through the CPU queue.
    ///
    /// # Safety
    /// The indices must be readable, and each row's place writable.
    pub unsafe fn gather_on_cpu(
        &self,
        selection: &Selection,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let (parts, rows) = (self.parts.get()?, selection.rows);
        rows.check(&parts.drive)?;
        let mut cpu = parts.cpu.lock();
        let (shift, most, mut indices) = (self.block_bytes.ilog2(), cpu.slot_bytes(), Ok(()));
        let wanted = (0..selection.count()).map_while(|position| {
            // SAFETY: the caller vouches for the indices.
            let row = unsafe { selection.row(position) }.map_err(|error| indices = Err(error));
            Some(rows.pieces(row.ok()?, position * selection.out_stride, shift, most))
        });
        let pieces = wanted.flatten().filter(|piece| piece.bytes > 0);
        // SAFETY: each piece lies within its row's place, for which the caller vouches.
        unsafe { cpu.scatter(pieces, selection.out as *mut u8, interrupted) }?;
        indices
    }

    /// Puts a gather into GPU memory on `stream`. With `check`, it then does as [`Handle::check`],
    /// before any other thread can; without, its failures are left for that call.
    ///
    /// # Safety
    /// `stream` must be a live stream of `device`, and one index must always mean one device. The
    /// indices and the output must be its memory for as long as `memory` lives.
    pub unsafe fn gather_on_gpu(
        &self,
        device: &Arc<dyn Device>,
        stream: StreamHandle,
        selection: &Selection,
        memory: Guard,
        check: Option<Interrupted<'_>>,
    ) -> Result<()> {
        let parts = self.parts.get()?;
        selection.rows.check(&parts.drive)?;
        let mut gatherers = parts.gatherers.lock();
        if selection.count() > 0 {
            let (rows, cache) = (&selection.rows, selection.cache);
            let array = cache.map(|cache| Gatherer::array(rows, cache.bytes, self.block_bytes));
            let slot_bytes = (array.and_then(|array| array.line_bytes))
                .unwrap_or_else(|| Gatherer::slot_bytes(rows, self.block_bytes));
            let key = (device.info().index, slot_bytes, cache.map(|cache| cache.id));
            let array = array.as_ref().map(|shape| (&parts.claims, shape));
            let gatherer = match gatherers.entry(key) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(Gatherer::new(
                    device,
                    &parts.drive,
                    slot_bytes,
                    array,
                    self.timeout,
                )?),
            };
            // SAFETY: the caller's promise.
            unsafe { gatherer.start(selection, stream, memory) }?;
        }
        check.map_or(Ok(()), |interrupted| check_all(&mut gatherers, interrupted))
    }

    /// An error unless `rows` can have a cache of `bytes`.
    pub fn check_cache(&self, rows: &Rows, bytes: u64) -> Result<()> {
        Gatherer::array(rows, bytes, self.block_bytes).check(self.drive()?).map(drop)
    }

    /// What a table's cache has done so far, on each GPU that has it.
    pub fn cache_counts(&self, id: u64) -> Result<Vec<nvm_array_counts>> {
        let gatherers = self.parts.get()?.gatherers.lock();
        let own = gatherers.iter().filter(|(key, _)| key.2 == Some(id));
        own.filter_map(|(_, gatherer)| Some(gatherer.cache()?.counts())).collect()
    }

    /// Frees a table's cache, and returns the first failure among its unchecked gathers.
    pub fn free_cache(&self, id: u64, interrupted: Interrupted<'_>) -> Result<()> {
        let mut first = Ok(());
        self.parts.get()?.gatherers.lock().retain(|key, gatherer| {
            if key.2 == Some(id) {
                first = first.clone().and(gatherer.check(interrupted));
            }
            key.2 != Some(id)
        });
        first
    }

    /// Waits for every gather that has not been checked, and returns the first failure among them.
    pub fn check(&self, interrupted: Interrupted<'_>) -> Result<()> {
        check_all(&mut self.parts.get()?.gatherers.lock(), interrupted)
    }
}

fn check_all(gatherers: &mut Gatherers, interrupted: Interrupted<'_>) -> Result<()> {
    let mut first = Ok(());
    for gatherer in gatherers.values_mut() {
        first = first.and(gatherer.check(interrupted));
    }
    first
}
