//! The state behind a [`Drive`](crate::Drive) and its tables.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{
    batch::{Call, Gatherer, Key, Operation, TableState},
    gpu::Output,
    header::Header,
    pins::Demand,
    source::Source,
};
use crate::{
    Result,
    cuda::{Device, Stream},
    error,
    nvme::volume::{HostIo, Indices, Ranges, Rows, Selection, Wanted},
    wait,
};

/// What a call moves of a table.
#[derive(Clone, Copy)]
pub enum Batch {
    /// Its first row.
    First,
    Rows(Indices),
    /// The table is then the drive's own, whose one row is all of it.
    Ranges(Ranges),
}

pub struct OpenDrive {
    gatherers: Mutex<Vec<Arc<Gatherer>>>,
    pub tables: Mutex<Vec<Weak<TableState>>>,
    /// The table of its batches of ranges, which keeps their failure.
    pub whole: Arc<TableState>,
    /// That of the last table that had one.
    header: Mutex<Option<Arc<Header>>>,
    /// Held while a write is put in order with the others.
    writer: Mutex<()>,
    pub cpu: Mutex<HostIo>,
    pub source: Arc<Source>,
}

/// Whether `stream` is being captured, which a call that `waits` cannot be.
///
/// # Safety
/// `stream` must be live.
unsafe fn is_captured(device: &dyn Device, stream: Stream, waits: bool) -> Result<bool> {
    // SAFETY: the caller's promise.
    match unsafe { device.check_stream(stream) }? {
        true if waits => {
            Err(error!(Unsupported, "a call that waits cannot be captured in a CUDA graph")
                .with_help("make it without a check, and check after the replays"))
        }
        is_captured => Ok(is_captured),
    }
}

/// Waits for a call's own gathers, and returns its failure or one that was pending.
fn finish(gatherers: &[Arc<Gatherer>], table: &TableState, own: &Arc<TableState>) -> Result<()> {
    let waits = gatherers.iter().map(|one| one.wait(|table| Arc::ptr_eq(table, own)));
    waits.fold(Ok(()), Result::and).and(table.take_failure()).and(own.take_failure())
}

impl OpenDrive {
    pub fn new(source: Source) -> Result<Self> {
        let cpu = Mutex::new(HostIo::new(&source.volume, source.timeout)?);
        let whole = TableState::new(Rows::one(0, source.volume.bytes()), None, None);
        let (gatherers, tables, header, writer) = Default::default();
        Ok(Self { gatherers, tables, whole, header, writer, cpu, source: source.into() })
    }

    /// Checks all that the host can of a call.
    fn select<'a>(
        &self,
        table: &'a TableState,
        batch: Batch,
        memory: &Output,
    ) -> Result<Selection<'a>> {
        let (rows, stride) = (&table.rows, memory.stride.unwrap_or(table.rows.row_bytes));
        let wanted = match batch {
            Batch::First => Wanted::Rows { rows, indices: None, stride },
            Batch::Rows(indices) => Wanted::Rows { rows, indices: Some(indices), stride },
            Batch::Ranges(ranges) => Wanted::Ranges(ranges),
        };
        let selection = Selection { wanted, memory: memory.address };
        rows.check(&self.source.volume)?;
        selection.check()?;
        self.check_header(table).map(|()| selection)
    }

    /// Reads a batch of `table`. On a GPU it may return at once, unless `check` has it wait and return
    /// the table's pending failure.
    ///
    /// # Safety
    /// The batch's integers and each place must be memory of the output's GPU, or of the host, until the
    /// output's owner is dropped. Its stream must be live.
    pub unsafe fn read(
        &self,
        table: &Arc<TableState>,
        batch: Batch,
        out: Output,
        check: bool,
    ) -> Result<()> {
        let rows = match batch {
            Batch::First => None,
            Batch::Rows(indices) => Some((indices.count, table.rows.row_bytes)),
            Batch::Ranges(it) => Some((it.offsets.count, it.capacity / it.offsets.count.max(1))),
        };
        let (selection, Source { locks, tier, .. }) =
            (self.select(table, batch, &out)?, &*self.source);
        locks.before_read(table.rows.range())?;
        let prepare = |device, waits| {
            tier.as_ref()
                .map(|it| it.prepare(device, &Demand { range: table.rows.range(), rows, waits }))
                .transpose()
        };
        let Some((gpu, stream)) = out.gpu else {
            self.writers()?.iter().try_for_each(|writer| writer.wait(|_| true))?;
            prepare(None, true)?;
            // SAFETY: the caller's promise.
            return unsafe { wait::lock(&self.cpu)?.gather(&selection) };
        };
        let (own, mut used) = (if check { table.for_one_call() } else { table.clone() }, None);
        if selection.count() > 0 {
            // SAFETY: the caller vouches for the stream.
            let is_captured = unsafe { is_captured(&*gpu.0, stream, check) }?;
            // Until a write is known to have ended, changes of the file are taken for its own.
            self.writers()?.iter().for_each(|writer| writer.retire());
            let gatherer = used.insert(self.gatherer(&gpu.0, table, Operation::Read)?);
            let (view, _memory) = (prepare(Some(&gpu.0), check)?, out.owner);
            let call = Call {
                operation: Operation::Read,
                stream,
                is_captured,
                view,
                _memory,
                writing: None,
            };
            // SAFETY: the caller's promise.
            unsafe { gatherer.start(&own, &selection, call) }?;
        }
        if check { finish(used.as_slice(), table, &own) } else { Ok(()) }
    }

    /// Writes a batch of `table`, as `read` reads one.
    ///
    /// One GPU's writes share its locks. Those of the host and of other GPUs wait for each other here.
    ///
    /// # Safety
    /// As for `read`.
    pub unsafe fn write(
        &self,
        table: &Arc<TableState>,
        batch: Batch,
        from: Output,
        check: bool,
    ) -> Result<()> {
        let (selection, Source { locks, volume, .. }) =
            (self.select(table, batch, &from)?, &*self.source);
        if !volume.is_writable() && !table.rows.range().is_empty() {
            return Err(error!(
                Invalid,
                "cannot write to {}: the drive was opened for reading only",
                volume.name()
            )
            .with_help("open it as writable"));
        }
        let (range, context) =
            (table.rows.range(), from.gpu.as_ref().map(|(gpu, _)| gpu.0.info().context));
        let is_elsewhere = |gatherer: &Gatherer| Some(gatherer.key.context) != context;
        let writer = wait::lock(&self.writer)?;
        self.writers()?
            .iter()
            .filter(|it| is_elsewhere(it))
            .try_for_each(|it| it.wait(|_| true))?;
        self.free_caches(table, |gatherer| is_elsewhere(gatherer) && !gatherer.has_graphs());
        let Some((gpu, stream)) = from.gpu else {
            locks.check_write(range, 0)?;
            let _writing = locks.writing(None);
            // SAFETY: the caller's promise.
            return unsafe { wait::lock(&self.cpu)?.scatter(&selection) };
        };
        let (own, mut used) =
            (if check { table.for_one_call() } else { table.clone() }, Vec::new());
        if selection.count() > 0 {
            // SAFETY: the caller vouches for the stream.
            let is_captured = unsafe { is_captured(&*gpu.0, stream, check) }?;
            used.push(self.gatherer(&gpu.0, table, Operation::Write)?);
            if table.cache_bytes.is_some() {
                used.push(self.gatherer(&gpu.0, table, Operation::Evict)?);
                used[1].make_cache(&own)?;
            }
            locks.check_write(range.clone(), used.len() - 1)?;
            let (owner, mut writing) =
                (Arc::new(from.owner), Some(locks.writing(is_captured.then_some(range))));
            for (gatherer, operation) in used.iter().zip([Operation::Write, Operation::Evict]) {
                let (_memory, writing) = (Box::new(owner.clone()), writing.take());
                let call = Call { operation, stream, is_captured, view: None, _memory, writing };
                // SAFETY: the caller's promise.
                unsafe { gatherer.start(&own, &selection, call) }?;
            }
        }
        drop(writer);
        if check { finish(&used, table, &own) } else { Ok(()) }
    }

    /// The header in `bytes`, if the drive's files show when it may have changed. A file's tables mostly
    /// have the same, which is then read once.
    pub fn header(&self, bytes: Range<u64>) -> Result<Option<Arc<Header>>> {
        let (volume, mut last) = (&self.source.volume, wait::lock(&self.header)?);
        if !last.as_ref().is_some_and(|it| it.bytes == bytes && it.check(volume, &self.cpu).is_ok())
        {
            *last = Header::new(volume, &self.cpu, bytes)?.map(Arc::new);
        }
        Ok(last.clone())
    }

    pub fn check_header(&self, table: &TableState) -> Result<()> {
        self.source.volume.joined().iter().try_for_each(|joined| joined.check())?;
        table.header.iter().try_for_each(|header| header.check(&self.source.volume, &self.cpu))
    }

    fn gatherer(
        &self,
        device: &Arc<dyn Device>,
        table: &TableState,
        operation: Operation,
    ) -> Result<Arc<Gatherer>> {
        let context = device.info().context;
        let key = match operation {
            Operation::Write => Key::of_writes(context),
            _ => Key::of(context, table, &self.source.volume),
        };
        let mut all = wait::lock(&self.gatherers)?;
        if let Some(found) = all.iter().find(|gatherer| gatherer.key == key) {
            return Ok(found.clone());
        }
        let gatherer = Arc::new(Gatherer::new(key, &self.source, device)?);
        all.push(gatherer.clone());
        Ok(gatherer)
    }

    fn gatherers_where(&self, is_wanted: impl Fn(Key) -> bool) -> Result<Vec<Arc<Gatherer>>> {
        Ok(wait::lock(&self.gatherers)?.iter().filter(|it| is_wanted(it.key)).cloned().collect())
    }

    /// The gatherers that read `table`, one for each CUDA context.
    pub fn gatherers_of(&self, table: &TableState) -> Result<Vec<Arc<Gatherer>>> {
        self.gatherers_where(|key| key == Key::of(key.context, table, &self.source.volume))
    }

    /// The gatherers that write, one for each CUDA context.
    pub fn writers(&self) -> Result<Vec<Arc<Gatherer>>> {
        self.gatherers_where(|key| key.writes)
    }

    /// Waits for every batch and every replay so far. Their failures are left with their tables.
    pub fn wait(&self) -> Result<()> {
        let gatherers = self.gatherers_where(|_| true)?;
        gatherers.iter().map(|gatherer| gatherer.check(|_| true)).fold(Ok(()), Result::and)
    }

    /// Frees those caches of `table` that `is_wanted` picks, once their gathers have ended.
    pub fn free_caches(&self, table: &TableState, is_wanted: impl Fn(&Gatherer) -> bool) {
        let is_own = |it: &mut Arc<Gatherer>| it.key.cache_of == Some(table.id) && is_wanted(it);
        // They are dropped after the lock has been released.
        let own: Vec<_> = self.gatherers.lock().extract_if(.., is_own).collect();
        drop(own);
    }

    /// Frees all that GPUs keep for its tables, after `wait`. Returns whether no graph, no queues and no
    /// array then use it.
    pub fn let_go_of_gpus(&self) -> bool {
        let idle: Vec<_> = self.gatherers.lock().extract_if(.., |it| !it.has_graphs()).collect();
        drop(idle);
        Arc::strong_count(&self.source) == 1 && Arc::strong_count(&self.source.locks) == 1
    }

    /// Waits for every write so far, and moves them to stable storage.
    pub fn flush(&self) -> Result<()> {
        self.writers()?.iter().try_for_each(|writer| writer.check(|_| true))?;
        wait::lock(&self.cpu)?.flush()
    }

    pub fn close(&self) -> Result<()> {
        let waited = self.wait().and(self.whole.take_failure());
        let tables: Vec<_> = self.tables.lock().iter().filter_map(Weak::upgrade).collect();
        let checked = tables.iter().map(|table| table.take_failure()).fold(waited, Result::and);
        let flushed =
            if self.source.volume.is_writable() { wait::lock(&self.cpu)?.flush() } else { Ok(()) };
        checked.and(flushed)
    }
}
