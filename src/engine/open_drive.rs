//! The state behind a [`Drive`](crate::Drive) and its tables: it takes each call to the CPU or to a GPU.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    access::pinner,
    batch::{Call, HostSlots, Key, Operation, Runner, TableState},
    coherence::{Write, Writer},
    failure,
    header::{ParsedHeader, TableHeader},
    memory::Output,
    source::Source,
    staging::StagingPool,
};
use crate::{
    Result,
    cuda::{Device, Stream},
    error,
    file::{Access, Change, FileSet, Header, Version},
    nvme::volume::{Indices, Ranges, Rows, Selection, Storage, Wanted},
    wait::{self, Backoff},
};

/// How long the threads that served a destroyed graph may take to let go of its drive.
const RELEASE_TIME: Duration = Duration::from_millis(200);

/// What a call moves of a table.
#[derive(Clone, Copy)]
pub enum Batch {
    /// The table's first row.
    First,
    Rows(Indices),
    /// Ranges. The table is then the drive's own, whose one row is all of the drive.
    Ranges(Ranges),
}

impl Batch {
    fn access(&self, rows: &Rows) -> Access {
        let table = rows.range();
        match self {
            Self::First => Access::Range(table),
            Self::Rows(indices) => {
                Access::Rows { table, count: indices.count, row_bytes: rows.row_bytes }
            }
            Self::Ranges(Ranges { offsets, capacity, .. }) => Access::Rows {
                table,
                count: offsets.count,
                row_bytes: capacity / offsets.count.max(1),
            },
        }
    }
}

/// A call that reads on a GPU, once the host has checked it.
pub(super) struct Read<'a> {
    pub operation: Operation,
    pub key: Key,
    pub selection: Selection<'a>,
    pub access: Access,
    pub version: Version,
}

pub struct OpenDrive {
    runners: Mutex<Vec<Arc<Runner>>>,
    /// The slots in host memory of each table that has any, by its id.
    pub(super) host_slots: Mutex<BTreeMap<u64, Arc<Mutex<HostSlots>>>>,
    pub tables: Mutex<Vec<Weak<TableState>>>,
    /// The table of the drive's batches of ranges, which keeps their failure.
    pub whole: Arc<TableState>,
    /// The header of the last table that had one. A file's tables mostly have the same.
    last_header: Mutex<Option<Arc<TableHeader>>>,
    pub parsed_header: ParsedHeader,
    /// Held while a write is put in order with the others, and by the CPU's reads of a writable drive.
    write_order: Mutex<()>,
    is_closed: AtomicBool,
    pub staging: LazyLock<Arc<StagingPool>>,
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

/// Waits for the batches of a call, whose table is `own`. Returns their failure, or one that `table` had.
fn finish(runners: &[Arc<Runner>], table: &TableState, own: &Arc<TableState>) -> Result<()> {
    let waits = runners.iter().map(|one| one.wait(|table| Arc::ptr_eq(table, own)));
    waits.fold(Ok(()), Result::and).and(table.failure.take()).and(own.failure.take())
}

impl OpenDrive {
    pub fn new(source: Source) -> Self {
        Self {
            runners: Mutex::default(),
            host_slots: Mutex::default(),
            tables: Mutex::default(),
            whole: TableState::new(Rows::one(0, source.storage().bytes()), None, None, None),
            last_header: Mutex::default(),
            parsed_header: ParsedHeader::default(),
            write_order: Mutex::default(),
            is_closed: AtomicBool::new(false),
            staging: LazyLock::new(StagingPool::shared),
            source: source.into(),
        }
    }

    pub fn storage(&self) -> &Storage {
        self.source.storage()
    }

    /// Checks all that the host can of a call's arguments.
    fn select<'a>(
        &self,
        table: &'a TableState,
        batch: Batch,
        memory: &Output,
    ) -> Result<Selection<'a>> {
        table.check_has_rows()?;
        let (rows, stride) = (&table.rows, memory.stride.unwrap_or(table.rows.row_bytes));
        let wanted = match batch {
            Batch::First => Wanted::Rows { rows, indices: None, stride },
            Batch::Rows(indices) => Wanted::Rows { rows, indices: Some(indices), stride },
            Batch::Ranges(ranges) => Wanted::Ranges(ranges),
        };
        let selection = Selection { wanted, memory: memory.address };
        rows.check(self.storage().bounds())?;
        selection.check().map(|()| selection)
    }

    /// Asks for the files' version, once for a call on `table`. It is an error if they have another layout.
    pub fn refresh(&self, table: &TableState) -> Result<Version> {
        if self.storage().is_writable() {
            // A write that has ended must no longer bar caches, nor have others' changes taken for its own.
            self.writers()?.iter().for_each(|writer| writer.retire());
        }
        let version = self.source.coherence.refresh()?;
        if let Some(header) = &table.header {
            header.check(self.storage(), version)?;
        }
        Ok(version)
    }

    /// An error if another program may have written the files since they were at version `since`.
    pub fn check_unchanged(&self, since: &Version) -> Result<()> {
        if self.refresh(&self.whole)?.since(since) == Change::Same {
            return Ok(());
        }
        Err(error!(Invalid, "{} has changed while it was being loaded", self.storage().name())
            .with_help("load it again once its writer has ended"))
    }

    /// Reads a batch of `table`. On a GPU it may return at once, unless `check` has it wait and return
    /// the table's pending failure.
    ///
    /// # Safety
    /// The batch's integers and each place must be memory of the output's GPU, or of the host, until the
    /// output's owner is dropped. The output's stream must be live.
    pub unsafe fn read(
        &self,
        table: &Arc<TableState>,
        batch: Batch,
        out: Output,
        check: bool,
    ) -> Result<()> {
        let (selection, coherence) = (self.select(table, batch, &out)?, &self.source.coherence);
        let (version, access) = (self.refresh(table)?, batch.access(&table.rows));
        coherence.before_read(access.bytes())?;
        let Some((gpu, _)) = &out.gpu else {
            // SAFETY: the caller's promise.
            return unsafe { self.read_on_host(table, &selection, &access) };
        };
        let (operation, key) = (Operation::Read, self.key_of(&*gpu.0, table));
        let read = Read { operation, key, selection, access, version };
        // SAFETY: the caller's promise.
        unsafe { self.read_on_gpu(table, read, out, check) }
    }

    /// # Safety
    /// As for `read`, and the output must be on a GPU.
    pub(super) unsafe fn read_on_gpu(
        &self,
        table: &Arc<TableState>,
        Read { operation, key, selection, access, version }: Read,
        out: Output,
        check: bool,
    ) -> Result<()> {
        let ((gpu, stream), coherence) = (out.gpu.expect("it is on a GPU"), &self.source.coherence);
        let own = if check { table.for_one_call() } else { table.clone() };
        let mut used = None;
        if selection.count() > 0 {
            // SAFETY: the caller vouches for the stream.
            let is_captured = unsafe { is_captured(&*gpu.0, stream, check) }?;
            let runner = used.insert(self.runner(&gpu.0, key)?);
            let mut view = coherence.pins().map(|pins| pins.view(access.bytes()));
            if let Some(warmer) =
                coherence.warmer.as_ref().filter(|_| !view.as_ref().is_some_and(|it| it.has_all))
            {
                warmer.prepare(Some(pinner(&gpu.0)), &access, check)?;
                view = coherence.pins().map(|pins| pins.view(access.bytes()));
            }
            let memory = Arc::new(out.owner);
            let call = Call {
                operation,
                stream,
                is_captured,
                version,
                view,
                memory,
                write: None,
                most_bytes: None,
            };
            // SAFETY: the caller's promise.
            unsafe { runner.start(&own, &selection, call) }?;
        }
        if check { finish(used.as_slice(), table, &own) } else { Ok(()) }
    }

    /// # Safety
    /// The selection's integers must be readable, and each place writable.
    pub(super) unsafe fn read_on_host(
        &self,
        table: &TableState,
        selection: &Selection,
        access: &Access,
    ) -> Result<()> {
        if let Some(warmer) = &self.source.coherence.warmer {
            warmer.prepare(None, access, true)?;
        }
        let mut _in_order = None;
        if self.storage().is_writable() {
            self.wait_for_writers()?;
            // No row is then read while the CPU is writing it.
            _in_order = Some(wait::lock(&self.write_order)?);
        }
        // SAFETY: the caller's promise.
        let served = unsafe { self.storage().gather(selection) }?;
        if let Some(counts) = &table.host_counts {
            *counts.lock() += served;
        }
        Ok(())
    }

    /// Writes a batch of `table`, as `read` reads one.
    ///
    /// One GPU's writes share its locks on blocks. Those of the host and of other GPUs wait for each other
    /// here.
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
        let (selection, storage) = (self.select(table, batch, &from)?, self.storage());
        let (version, reach) = (self.refresh(table)?, table.rows.range());
        if !storage.is_writable() && !reach.is_empty() {
            return Err(error!(
                Invalid,
                "cannot write to {}: the drive was opened for reading only",
                storage.name()
            )
            .with_help("open it as writable"));
        }
        let access = batch.access(&table.rows);
        if let Some(warmer) = &self.source.coherence.warmer
            && access.writes_parts_of_pages()
        {
            warmer.prepare(None, &access, check)?;
        }
        let context = from.gpu.as_ref().map(|(gpu, _)| gpu.0.info().context);
        let in_order = wait::lock(&self.write_order)?;
        for elsewhere in self.writers()?.iter().filter(|writer| Some(writer.key.context) != context)
        {
            elsewhere.wait(|_| true)?;
        }
        // Only a cache of gathers takes written rows out by itself.
        let evicts = table.has_row_cache();
        let writer = Writer::Table { id: table.id, context: context.filter(|_| evicts) };
        let Some((gpu, stream)) = from.gpu else {
            // SAFETY: the caller's promise.
            return unsafe { self.write_on_host(&selection, writer, reach) };
        };
        let own = if check { table.for_one_call() } else { table.clone() };
        let mut used = Vec::new();
        if selection.count() > 0 {
            // SAFETY: the caller vouches for the stream.
            let is_captured = unsafe { is_captured(&*gpu.0, stream, check) }?;
            used.push(self.runner(&gpu.0, Key::of_writes(gpu.0.info().context, &self.source))?);
            if evicts {
                // The cache must exist now, so that the rows are taken out of it behind the write.
                used.push(self.runner(&gpu.0, self.key_of(&*gpu.0, table).with_cache_of(table))?);
                used[1].make_cache(&own)?;
            }
            let write = Write { writer, bytes: reach.clone(), reach, is_replayed: is_captured };
            let mut write = Some(self.source.coherence.begin_write(write)?);
            let memory = Arc::new(from.owner);
            for (runner, operation) in used.iter().zip([Operation::Write, Operation::Evict]) {
                let (memory, write) = (memory.clone(), write.take());
                let call = Call {
                    operation,
                    stream,
                    is_captured,
                    version,
                    view: None,
                    memory,
                    write,
                    most_bytes: None,
                };
                // SAFETY: the caller's promise.
                unsafe { runner.start(&own, &selection, call) }?;
            }
        }
        drop(in_order);
        if check { finish(&used, table, &own) } else { Ok(()) }
    }

    /// # Safety
    /// The selection's integers and each place must be readable.
    unsafe fn write_on_host(
        &self,
        selection: &Selection,
        writer: Writer,
        reach: Range<u64>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { selection.survey(self.storage().bytes()) }?;
        let write = Write { writer, reach, bytes: bytes.clone(), is_replayed: false };
        let _guard = self.source.coherence.begin_write(write)?;
        // SAFETY: the caller's promise.
        unsafe { self.storage().scatter(selection, &bytes) }
    }

    /// Checks a new table's `header`, and returns it if the drive's files show when it may have changed.
    pub fn adopt_header(&self, header: Header) -> Result<Option<Arc<TableHeader>>> {
        let (storage, bytes) = (self.storage(), header.bytes());
        storage.bounds().check(bytes.start, bytes.end.saturating_sub(bytes.start))?;
        let is_device =
            |files: &Arc<FileSet>| files.only_file().is_some_and(|file| file.is_device());
        if storage.file_sets().iter().all(is_device) {
            return Ok(None);
        }
        let mut last = wait::lock(&self.last_header)?;
        let header = last
            .take()
            .filter(|last| last.header == header)
            .unwrap_or_else(|| Arc::new(TableHeader::new(header)));
        header.check(storage, self.source.coherence.refresh()?)?;
        Ok(Some(last.insert(header).clone()))
    }

    fn key_of(&self, device: &dyn Device, table: &TableState) -> Key {
        Key::of(device.info().context, table, &self.source)
    }

    pub(super) fn runner(&self, device: &Arc<dyn Device>, key: Key) -> Result<Arc<Runner>> {
        let mut all = wait::lock(&self.runners)?;
        if let Some(found) = all.iter().find(|runner| runner.key == key) {
            return Ok(found.clone());
        }
        let runner = Runner::new(key, &self.source, device)?;
        all.push(runner.clone());
        Ok(runner)
    }

    fn runners_where(&self, is_wanted: impl Fn(Key) -> bool) -> Result<Vec<Arc<Runner>>> {
        Ok(wait::lock(&self.runners)?.iter().filter(|it| is_wanted(it.key)).cloned().collect())
    }

    /// The runners that read `table`, in any CUDA context.
    pub fn readers_of(&self, table: &TableState) -> Result<Vec<Arc<Runner>>> {
        let is_own = |key: Key| key == Key::of(key.context, table, &self.source);
        self.runners_where(|key| is_own(key) || key.cache_of == Some(table.id))
    }

    /// The runners that write, one for each CUDA context.
    pub fn writers(&self) -> Result<Vec<Arc<Runner>>> {
        self.runners_where(|key| key.writes)
    }

    /// Waits for the scatters that are on streams.
    pub fn wait_for_writers(&self) -> Result<()> {
        self.writers()?.iter().try_for_each(|writer| writer.wait(|_| true))
    }

    /// Waits for every batch and every replay so far. Their failures are left with their tables.
    pub fn wait(&self) -> Result<()> {
        let runners = self.runners_where(|_| true)?;
        runners.iter().map(|runner| runner.check(|_| true)).fold(Ok(()), Result::and)
    }

    /// Waits as `wait` does, and returns the failure of `table`, or else a change of its layout.
    pub fn check(&self, table: &TableState) -> Result<()> {
        self.wait().and(table.failure.take())?;
        self.refresh(table).map(drop)
    }

    /// Waits for the batches of `table`, and returns its failure.
    pub fn finish_table(&self, table: &TableState) -> Result<()> {
        let runners = self.readers_of(table)?.into_iter().chain(self.writers()?);
        let waits = runners.map(|runner| runner.check(|other| other.id == table.id));
        waits.fold(Ok(()), Result::and).and(table.failure.take())
    }

    /// Frees the caches of `table`, once their gathers have ended.
    pub fn free_caches(&self, table: &TableState) {
        let is_own = |runner: &mut Arc<Runner>| runner.key.cache_of == Some(table.id);
        // The runners are dropped after the lock has been released.
        let own: Vec<_> = self.runners.lock().extract_if(.., is_own).collect();
        let on_host = self.host_slots.lock().remove(&table.id);
        drop((own, on_host));
    }

    /// Frees the caches of the gathers of `table`, unless a graph uses them.
    pub(super) fn free_row_caches(&self, table: &TableState) -> Result<()> {
        let is_own = |key: Key| key.cache_of == Some(table.id) && !key.has_slots;
        self.runners_where(is_own)?.iter().try_for_each(|runner| runner.wait(|_| true))?;
        let is_idle = |runner: &mut Arc<Runner>| is_own(runner.key) && !runner.has_graphs();
        // The runners are dropped after the lock has been released.
        let idle: Vec<_> = self.runners.lock().extract_if(.., is_idle).collect();
        drop(idle);
        Ok(())
    }

    /// Frees all that GPUs keep for the drive's tables, after `wait`. Returns whether no graph, no queues, no
    /// array and no slots then use the drive.
    pub fn let_go_of_gpus(&self) -> bool {
        let idle: Vec<_> = self
            .runners
            .lock()
            .extract_if(.., |it| !it.has_graphs() && !it.key.has_slots)
            .collect();
        drop(idle);
        let is_alone = || {
            Arc::strong_count(&self.source) == 1 && Arc::strong_count(&self.source.coherence) == 1
        };
        Backoff::SLEEP.until(RELEASE_TIME, is_alone)
    }

    /// Waits for every write so far, and moves them to stable storage. It returns the pending failure of
    /// `table`, or else any failed write that no call has returned.
    pub fn flush(&self, table: &TableState) -> Result<()> {
        let waited = self.writers()?.iter().try_for_each(|writer| writer.check(|_| true));
        let flushed = waited
            .and_then(|()| self.source.settle_launches())
            .and_then(|()| self.storage().flush());
        table.failure.take().and_then(|()| self.source.coherence.failed_writes.take()).and(flushed)
    }

    /// Waits for all work, and flushes a writable drive. It returns the first failure that is pending, and
    /// the others are printed.
    pub fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        let waited = self.wait();
        let flushed = if self.storage().is_writable() {
            self.flush(&self.whole)
        } else {
            self.whole.failure.take()
        };
        waited.and(flushed)?;
        let tables: Vec<_> = self.tables.lock().iter().filter_map(Weak::upgrade).collect();
        tables.iter().try_for_each(|table| table.failure.take())
    }
}

impl Drop for OpenDrive {
    fn drop(&mut self) {
        if self.is_closed.load(Relaxed) || !self.storage().is_writable() {
            return;
        }
        let waited =
            self.writers().and_then(|all| all.iter().try_for_each(|writer| writer.check(|_| true)));
        // A file that was flushed and then deleted has lost nothing.
        let files = self.storage().file_sets();
        let flush = || {
            let is_flushed = !files.is_empty() && files.iter().all(|files| files.is_flushed());
            if is_flushed { Ok(()) } else { self.storage().flush() }
        };
        if let Err(error) = waited.and_then(|()| flush()) {
            failure::print(&error.context("a drive was dropped, and its writes may be lost"));
        }
    }
}
