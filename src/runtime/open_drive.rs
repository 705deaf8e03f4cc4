//! The state behind a [`Drive`](crate::Drive) and its tables.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Info,
    gather::{Gatherer, Key, TableState},
    gpu::Output,
    range_lock::RangeLocks,
};
use crate::{
    Result,
    cuda::Device,
    error,
    queue::{GpuQueues, QueueConfig},
    volume::{HostIo, Indices, Selection, Volume},
    wait,
};

pub struct OpenDrive {
    pub volume: Volume,
    pub locks: Arc<RangeLocks>,
    pub cpu: Mutex<HostIo>,
    /// That of the queues that were made last.
    pub info: Mutex<Info>,
    pub tables: Mutex<Vec<Weak<TableState>>>,
    gatherers: Mutex<Vec<Arc<Gatherer>>>,
    timeout: Duration,
}

impl OpenDrive {
    pub fn new(volume: Volume, timeout: Duration) -> Result<Self> {
        Ok(Self {
            cpu: Mutex::new(HostIo::new(&volume, timeout)?),
            locks: RangeLocks::new(&volume),
            info: Mutex::new(Info::unused(&volume)),
            tables: Mutex::default(),
            gatherers: Mutex::default(),
            volume,
            timeout,
        })
    }

    pub fn open_queues(&self, device: &Arc<dyn Device>, config: QueueConfig) -> Result<GpuQueues> {
        let config = QueueConfig { timeout: self.timeout, leave_room: true, ..config };
        let queues = GpuQueues::open(device, &self.volume, &config)?;
        *self.info.lock() = Info::of(&queues);
        Ok(queues)
    }

    /// Gathers rows of `table`, or without indices its first. On a GPU it may return at once, unless
    /// `check` has it wait and return the table's pending failure.
    ///
    /// # Safety
    /// The indices and each row's place must be memory of the output's GPU, or of the host, until the
    /// output's owner is dropped. Its stream must be live.
    pub unsafe fn gather(
        &self,
        table: &Arc<TableState>,
        indices: Option<Indices>,
        out: Output,
        check: bool,
    ) -> Result<()> {
        let (rows, out_stride) = (table.rows, out.stride.unwrap_or(table.rows.row_bytes));
        rows.check(&self.volume)?;
        indices.iter().try_for_each(Indices::check)?;
        if out_stride < rows.row_bytes {
            return Err(error!(
                Usage,
                "rows of {} bytes overlap at a stride of {out_stride}", rows.row_bytes
            ));
        }
        let selection = Selection { rows, indices, out: out.address, out_stride };
        self.locks.before_read(rows.range())?;
        let Some((gpu, stream)) = out.gpu else {
            // SAFETY: the caller's promise.
            return unsafe { wait::lock(&self.cpu)?.gather(&selection) };
        };
        let (own, mut waited) = (if check { table.for_one_call() } else { table.clone() }, Ok(()));
        if selection.count() > 0 {
            let gatherer = self.gatherer(&gpu.0, table)?;
            // SAFETY: the caller's promise.
            unsafe { gatherer.start(&own, &selection, stream, out.owner) }?;
            if check {
                waited = gatherer.wait(|gather| Arc::ptr_eq(&gather.table, &own));
            }
        }
        if check { waited.and(table.take_failure()).and(own.take_failure()) } else { Ok(()) }
    }

    fn gatherer(&self, device: &Arc<dyn Device>, table: &TableState) -> Result<Arc<Gatherer>> {
        let (key, mut all) =
            (Key::of(device.info().context, table, &self.volume), wait::lock(&self.gatherers)?);
        if let Some(found) = all.iter().find(|gatherer| gatherer.key == key) {
            return Ok(found.clone());
        }
        let queues = self.open_queues(device, key.queue_config(device.info(), &self.volume))?;
        let gatherer = Arc::new(Gatherer::new(key, queues, &self.locks, table)?);
        all.push(gatherer.clone());
        Ok(gatherer)
    }

    /// The gatherers that serve `table`, one for each CUDA context.
    pub fn gatherers_of(&self, table: &TableState) -> Result<Vec<Arc<Gatherer>>> {
        let serves =
            |one: &&Arc<Gatherer>| one.key == Key::of(one.key.context, table, &self.volume);
        Ok(wait::lock(&self.gatherers)?.iter().filter(serves).cloned().collect())
    }

    /// Waits for every gather that has been started. Their failures are left with their tables.
    pub fn wait(&self) -> Result<()> {
        let gatherers = wait::lock(&self.gatherers)?.clone();
        gatherers
            .iter()
            .map(|gatherer| gatherer.wait_for_started(|_| true))
            .fold(Ok(()), Result::and)
    }

    /// Frees the caches of `table`, once their gathers have ended.
    pub fn free_caches(&self, table: &TableState) {
        let is_own = |gatherer: &mut Arc<Gatherer>| gatherer.key.cache_of == Some(table.id);
        // They are dropped after the lock has been released.
        let own: Vec<_> = self.gatherers.lock().extract_if(.., is_own).collect();
        drop(own);
    }

    pub fn close(&self) -> Result<()> {
        let waited = self.wait();
        let tables: Vec<_> = self.tables.lock().iter().filter_map(Weak::upgrade).collect();
        let checked = tables.iter().map(|table| table.take_failure()).fold(waited, Result::and);
        let flushed =
            if self.volume.is_writable() { wait::lock(&self.cpu)?.flush() } else { Ok(()) };
        checked.and(flushed)
    }
}
