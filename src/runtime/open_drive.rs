//! The state behind a [`Drive`](crate::Drive) and its tables.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{
    gather::{Gatherer, Key, TableState},
    gpu::Output,
    pins::Demand,
    source::Source,
};
use crate::{
    Result,
    cuda::Device,
    error,
    volume::{HostIo, Indices, Selection},
    wait,
};

pub struct OpenDrive {
    gatherers: Mutex<Vec<Arc<Gatherer>>>,
    pub tables: Mutex<Vec<Weak<TableState>>>,
    pub cpu: Mutex<HostIo>,
    pub source: Arc<Source>,
}

impl OpenDrive {
    pub fn new(source: Source) -> Result<Self> {
        let cpu = Mutex::new(HostIo::new(&source.volume, source.timeout)?);
        Ok(Self {
            gatherers: Mutex::default(),
            tables: Mutex::default(),
            cpu,
            source: source.into(),
        })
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
        rows.check(&self.source.volume)?;
        indices.iter().try_for_each(Indices::check)?;
        if out_stride < rows.row_bytes {
            return Err(error!(
                Usage,
                "rows of {} bytes overlap at a stride of {out_stride}", rows.row_bytes
            ));
        }
        let selection = Selection { rows, indices, out: out.address, out_stride };
        let Source { locks, tier, .. } = &*self.source;
        self.check_header(table)?;
        locks.before_read(rows.range())?;
        let prepare = |device, waits| {
            let wanted = indices.map(|indices| (indices.count, rows.row_bytes));
            let demand = Demand { range: rows.range(), rows: wanted, waits };
            tier.as_ref().map(|tier| tier.prepare(device, &demand)).transpose()
        };
        let Some((gpu, stream)) = &out.gpu else {
            prepare(None, true)?;
            // SAFETY: the caller's promise.
            return unsafe { wait::lock(&self.cpu)?.gather(&selection) };
        };
        let (own, mut waited) = (if check { table.for_one_call() } else { table.clone() }, Ok(()));
        if selection.count() > 0 {
            // SAFETY: the caller vouches for the stream.
            let is_captured = unsafe { gpu.0.check_stream(*stream) }?;
            if check && is_captured {
                return Err(error!(
                    Unsupported,
                    "a call that waits cannot be captured in a CUDA graph"
                )
                .with_help("gather without a check, and check the table after the replays"));
            }
            let (gatherer, view) = (self.gatherer(&gpu.0, table)?, prepare(Some(&gpu.0), check)?);
            // SAFETY: the caller's promise.
            unsafe { gatherer.start(&own, &selection, view, (*stream, is_captured), out.owner) }?;
            if check {
                waited = gatherer.wait(|table| Arc::ptr_eq(table, &own));
            }
        }
        if check { waited.and(table.take_failure()).and(own.take_failure()) } else { Ok(()) }
    }

    pub fn check_header(&self, table: &TableState) -> Result<()> {
        table.header.iter().try_for_each(|header| header.check(&self.source.volume, &self.cpu))
    }

    fn gatherer(&self, device: &Arc<dyn Device>, table: &TableState) -> Result<Arc<Gatherer>> {
        let key = Key::of(device.info().context, table, &self.source.volume);
        let mut all = wait::lock(&self.gatherers)?;
        if let Some(found) = all.iter().find(|gatherer| gatherer.key == key) {
            return Ok(found.clone());
        }
        let gatherer = Arc::new(Gatherer::new(key, &self.source, device)?);
        all.push(gatherer.clone());
        Ok(gatherer)
    }

    /// The gatherers that serve `table`, one for each CUDA context.
    pub fn gatherers_of(&self, table: &TableState) -> Result<Vec<Arc<Gatherer>>> {
        let serves =
            |one: &&Arc<Gatherer>| one.key == Key::of(one.key.context, table, &self.source.volume);
        Ok(wait::lock(&self.gatherers)?.iter().filter(serves).cloned().collect())
    }

    /// Waits for every gather and every replay so far. Their failures are left with their tables.
    pub fn wait(&self) -> Result<()> {
        let gatherers = wait::lock(&self.gatherers)?.clone();
        gatherers.iter().map(|gatherer| gatherer.check(|_| true)).fold(Ok(()), Result::and)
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
            if self.source.volume.is_writable() { wait::lock(&self.cpu)?.flush() } else { Ok(()) };
        checked.and(flushed)
    }
}
