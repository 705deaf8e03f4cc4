//! Rows on a drive, gathered by indices that may stay on the GPU.

use std::{fmt, ops::Range, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{Drive, Item, RowIndex, gpu::integers, handle::Handle};
use crate::{
    Result,
    engine::{
        access::pinner,
        array::ArrayCounts,
        batch::{SlotLayout, Stack, TableState, check_cache_size},
        info::Info,
        memory::{Gpu, Input, Output},
        open_drive::Batch,
    },
    error,
    file::{FilePart, Header, Pins},
    nvme::volume::{Indices, Ranges, Rows},
};

/// Where a [`Table`]'s rows are on a drive.
///
/// ```
/// let drive = nvm_gpu::Drive::open("emu:size=1M")?;
/// let table = nvm_gpu::TableOptions::new(16).offset(4096).open(&drive)?;
/// let mut rows = [0u64; 4];
/// table.gather_host(&[2, 0], &mut rows)?;
/// // Each word of the test pattern holds its own offset, plus one.
/// assert_eq!(rows, [4129, 4137, 4097, 4105]);
/// # Ok::<(), nvm_gpu::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TableOptions {
    row_size: u64,
    offset: u64,
    rows: Option<u64>,
    shards: Vec<(u64, u64)>,
    /// Of a stack: the sizes of each tensor's parts, and the offsets of each row's.
    tensors: Option<Vec<Vec<u64>>>,
    stacked: Vec<Vec<u64>>,
    cache_bytes: Option<u64>,
    header: Option<Range<u64>>,
    header_sha256: Option<[u8; 32]>,
    padding: Option<i64>,
}

impl TableOptions {
    /// As many rows of `row_size` bytes as the drive holds, with no cache.
    pub fn new(row_size: u64) -> Self {
        Self {
            row_size,
            offset: 0,
            rows: None,
            shards: Vec::new(),
            tensors: None,
            stacked: Vec::new(),
            cache_bytes: None,
            header: None,
            header_sha256: None,
            padding: None,
        }
    }

    /// A table whose rows are each several tensors, such as an expert's weights. For each tensor, `tensors` has
    /// the bytes in each of its parts, which follow each other in a slot and may lie anywhere on the drive.
    ///
    /// It needs a cache, and its rows are used by [`Table::acquire`].
    ///
    /// ```
    /// let mut options = nvm_gpu::TableOptions::stack(&[&[8, 8], &[16]]);
    /// options.stacked_row(&[0, 800, 64]).stacked_row(&[4000, 8, 128]).cache(1 << 20);
    /// let (table, mut slot) = (options.open(&nvm_gpu::Drive::open("emu")?)?, [0]);
    /// table.acquire_host(&[1], &mut slot)?;
    /// let first_tensors = table.slots_host()?.addresses()[0] as *const [u64; 2];
    /// // SAFETY: the slot keeps its row until the next acquire.
    /// assert_eq!(unsafe { *first_tensors.add(slot[0] as usize) }, [4001, 9]);
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn stack(tensors: &[&[u64]]) -> Self {
        Self { tensors: Some(tensors.iter().map(|parts| parts.to_vec()).collect()), ..Self::new(0) }
    }

    /// Appends a row to a [stack](TableOptions::stack), with the offset of each of its parts in turn.
    pub fn stacked_row(&mut self, offsets: &[u64]) -> &mut Self {
        self.stacked.push(offsets.into());
        self
    }

    /// The byte of the drive at which the first row starts. It needs no alignment.
    pub fn offset(&mut self, offset: u64) -> &mut Self {
        self.offset = offset;
        self
    }

    /// The number of rows, if they end before the drive does.
    pub fn rows(&mut self, rows: u64) -> &mut Self {
        self.rows = Some(rows);
        self
    }

    /// Appends `rows` rows that start at byte `offset`. A table of such shards takes no `offset` and no
    /// `rows` of its own.
    pub fn shard(&mut self, offset: u64, rows: u64) -> &mut Self {
        self.shards.push((offset, rows));
        self
    }

    /// The GPU memory that may keep rows for later gathers or acquires, on each GPU that makes any.
    pub fn cache(&mut self, bytes: u64) -> &mut Self {
        self.cache_bytes = Some(bytes);
        self
    }

    /// The bytes of the drive that describe the rows. If a file is saved again with others there,
    /// gathers fail, where they would otherwise give rows of the wrong shape.
    pub fn header(&mut self, bytes: Range<u64>) -> &mut Self {
        self.header = Some(bytes);
        self
    }

    /// The hash of the header as the caller parsed it. Opening fails if the drive has another.
    #[doc(hidden)]
    pub fn header_sha256(&mut self, hash: [u8; 32]) -> &mut Self {
        self.header_sha256 = Some(hash);
        self
    }

    /// The index for which a gather gives zeros, and that a scatter skips. It need not name a row.
    pub fn padding_index(&mut self, index: i64) -> &mut Self {
        self.padding = Some(index);
        self
    }

    /// Opens the table. Several can share a drive.
    pub fn open(&self, drive: &Drive) -> Result<Table> {
        let open = drive.shared.get()?;
        let Self { row_size, offset, rows, cache_bytes, header_sha256, padding, .. } = *self;
        let (storage, shards, mut stack) = (open.storage(), &self.shards, None);
        let is_plain = (offset, rows) == (0, None);
        let rows = if self.tensors.is_some() || !self.stacked.is_empty() {
            let Some(tensors) = self.tensors.clone().filter(|_| is_plain && shards.is_empty())
            else {
                return Err(error!(
                    Usage,
                    "a stack has stacked rows, and no offset, rows or shards"
                ));
            };
            let (made, span) = Stack::new(tensors, &self.stacked, storage.bounds())?;
            stack = Some(made);
            span
        } else if shards.is_empty() {
            let count = rows.or(drive.size().saturating_sub(offset).checked_div(row_size));
            let count =
                count.ok_or_else(|| error!(Usage, "rows of no bytes need a number of rows"))?;
            Rows::new(offset, row_size, count)
        } else if is_plain {
            Rows::sharded(row_size, shards, storage.bounds())?
        } else {
            return Err(error!(Usage, "a table of shards has no offset or rows of its own"));
        };
        rows.check(storage.bounds())?;
        if storage.is_writable() && rows.overlap() {
            return Err(error!(Invalid, "two shards of a writable table have the same bytes"));
        }
        let header = self
            .header
            .clone()
            .map(|bytes| open.adopt_header(Header::new(bytes, header_sha256)))
            .transpose()?
            .flatten();
        cache_bytes.map_or(Ok(()), check_cache_size)?;
        let state = TableState::new(rows, stack, cache_bytes, header);
        if state.stack.is_some() {
            SlotLayout::of(&state)?;
        }
        let mut tables = open.tables.lock();
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&state));
        Ok(Table {
            count: state.count(),
            row_bytes: state.row_bytes(),
            open: Handle::new(OpenTable { drive: drive.clone(), state }, "the table is closed"),
            padding,
        })
    }
}

/// Bytes of a [`Table`]'s rows, by where its gathers got them. A large batch on a GPU fetches each row once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// From the table's cache.
    pub gpu_cache: u64,
    /// From the page cache: read in place by a GPU, or copied by the CPU.
    pub page_cache: u64,
    /// By NVMe commands, or by read calls for what was not known to be cached.
    pub drive: u64,
    /// The bytes of its file that are pinned now. Unlike the others, it is not a running total.
    pub pinned: u64,
}

pub(super) struct OpenTable {
    pub drive: Drive,
    pub state: Arc<TableState>,
}

impl Drop for OpenTable {
    fn drop(&mut self) {
        if let Ok(drive) = self.drive.shared.get() {
            drive.free_caches(&self.state);
        }
    }
}

/// Rows of one size on a drive. [`TableOptions`] opens one.
///
/// Threads may share it, and gathers on different streams run side by side. The failure of a gather
/// that was not waited for stays with the table until a call returns it. If none does, it is
/// printed when the table goes.
pub struct Table {
    pub(super) open: Handle<OpenTable>,
    count: u64,
    row_bytes: u64,
    pub(super) padding: Option<i64>,
}

impl Table {
    /// The number of rows.
    pub fn rows(&self) -> u64 {
        self.count
    }

    /// The bytes in a row.
    pub fn row_size(&self) -> u64 {
        self.row_bytes
    }

    /// An error if it or its drive is closed, or if this process is a fork of the one that opened it.
    pub fn ensure_open(&self) -> Result<()> {
        self.open.get()?.drive.ensure_open()
    }

    /// Fills `out` with the rows that `indices` name, from the CPU.
    pub fn gather_host<I: RowIndex, T: Item>(&self, indices: &[I], out: &mut [T]) -> Result<()> {
        let list = self.list::<I>(indices.as_ptr() as u64, indices.len(), size_of_val(out))?;
        // SAFETY: the indices and the output are these slices, and `out` has room for the rows.
        unsafe { self.gather_raw(list, Output::host(out.as_mut_ptr() as u64), true) }
    }

    /// Fills `out` with consecutive `rows`, from the CPU.
    ///
    /// ```
    /// let table = nvm_gpu::TableOptions::new(8).open(&nvm_gpu::Drive::open("emu:size=1M")?)?;
    /// let mut rows = [0u64; 3];
    /// table.slice_host(2..5, &mut rows)?;
    /// assert_eq!(rows, [17, 25, 33]);
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn slice_host<T: Item>(&self, rows: Range<u64>, out: &mut [T]) -> Result<()> {
        // SAFETY: the output is `out`.
        unsafe { self.slice_raw(rows, out.as_mut_ptr() as u64, size_of_val(out) as u64) }
    }

    /// Does what [`Table::slice_host`] does, for the `bytes` of host memory at `address`.
    ///
    /// # Safety
    /// Those bytes must be writable.
    #[doc(hidden)]
    pub unsafe fn slice_raw(&self, rows: Range<u64>, address: u64, bytes: u64) -> Result<()> {
        let (table, all) = (self.open.get()?, self.rows());
        if rows.start > rows.end || rows.end > all {
            return Err(error!(Index, "rows {rows:?} are out of range for {all} rows"));
        }
        table.state.check_has_rows()?;
        self.check_size(rows.end - rows.start, bytes)?;
        let (offsets, lengths): (Vec<u64>, Vec<u64>) =
            table.state.rows.ranges_of(rows).map(|it| (it.start, it.end - it.start)).unzip();
        let list = |list: &[u64]| integers::<u64>(list.as_ptr() as u64, list.len());
        let ranges = Ranges {
            offsets: list(&offsets),
            lengths: list(&lengths),
            places: None,
            capacity: bytes,
        };
        let drive = table.drive.shared.get()?;
        // SAFETY: the integers are these vectors, and the caller vouches for the output.
        unsafe { drive.read(&table.state, Batch::Ranges(ranges), Output::host(address), true) }
    }

    /// The part of a file that each of its shards is, for [`OpenOptions::join`](crate::OpenOptions::join).
    /// Joining them fails if a name leads to another file by then.
    pub fn parts(&self) -> Result<Vec<FilePart>> {
        let table = self.open.get()?;
        let drive = table.drive.shared.get()?;
        let refusal =
            || error!(Invalid, "the rows of {} are not those of a file", drive.storage().name());
        let files = drive.storage().only_file_set().ok_or_else(refusal)?;
        let part_of = |bytes| {
            let Ok([mut part]) = <[FilePart; 1]>::try_from(Vec::from_iter(files.parts(bytes)))
            else {
                return Err(refusal());
            };
            // Joined files have their own paths and headers.
            if let [name] = table.drive.names() {
                part = part.at_path(name.into());
                if let Some(header) = &table.state.header {
                    part = part.described_by(header.header.clone());
                }
            }
            Ok(part)
        };
        table.state.check_has_rows()?;
        table.state.rows.ranges_of(0..self.rows()).map(part_of).collect()
    }

    /// Fills `out` with the rows that `indices` name, by a kernel on `stream`, and waits for it. It
    /// also returns the failure of an earlier [`Table::gather_async`] that has ended by then.
    pub fn gather<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        indices: &impl DevicePtr<I>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.gather_on(stream, indices, out, true)
    }

    /// Gathers as [`Table::gather`] does, without the wait. A failure is left for [`Table::check`]. It may be captured in a CUDA
    /// graph, which then keeps the drive open.
    pub fn gather_async<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        indices: &impl DevicePtr<I>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.gather_on(stream, indices, out, false)
    }

    fn gather_on<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        indices: &impl DevicePtr<I>,
        out: &mut impl DevicePtrMut<T>,
        check: bool,
    ) -> Result<()> {
        // A forked child must not get as far as CUDA.
        self.ensure_open()?;
        let ((gpu, handle), (first, _read)) = (Gpu::of(stream)?, indices.device_ptr(stream));
        let list = self.list::<I>(first, indices.len(), out.num_bytes())?;
        let (address, _write) = out.device_ptr_mut(stream);
        // SAFETY: `out` has room for the rows, and cudarc keeps both slices for the work on the
        // stream that `_read` and `_write` record.
        unsafe { self.gather_raw(list, Output::device(gpu, handle, address), check) }
    }

    fn check_size(&self, count: u64, out_bytes: u64) -> Result<()> {
        let row = self.row_size();
        if count.checked_mul(row) == Some(out_bytes) {
            return Ok(());
        }
        Err(error!(Usage, "the output has {out_bytes} bytes, not {count} rows of {row}"))
    }

    fn list<I: RowIndex>(&self, address: u64, count: usize, out_bytes: usize) -> Result<Indices> {
        self.check_size(count as u64, out_bytes as u64)?;
        Ok(Indices { padding: self.padding, ..integers::<I>(address, count) })
    }

    /// Gathers into any memory. The indices are where the output is: in the host, or on its GPU. On a
    /// GPU it is [`Table::gather`] with `check`, and [`Table::gather_async`] without.
    ///
    /// # Safety
    /// The indices must be readable and each row's place writable until the gather has ended, which
    /// is before the output's owner is dropped. The output's stream must be live.
    pub unsafe fn gather_raw(&self, indices: Indices, out: Output, check: bool) -> Result<()> {
        let table = self.open.get()?;
        // SAFETY: the caller's promise.
        unsafe { table.drive.shared.get()?.read(&table.state, Batch::Rows(indices), out, check) }
    }

    /// Writes `rows` to those that `indices` name, from the CPU. The drive must be writable.
    ///
    /// Of a repeated index the last counts. If any names no row, nothing is written.
    ///
    /// ```
    /// let drive = nvm_gpu::OpenOptions::new().write(true).open("emu")?;
    /// let (table, mut rows) = (nvm_gpu::TableOptions::new(2).open(&drive)?, [0u16; 2]);
    /// table.scatter_host(&[7, 8, 7], &[1u16, 2, 3])?;
    /// table.gather_host(&[7, 8], &mut rows)?;
    /// assert_eq!(rows, [3, 2]);
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    pub fn scatter_host<I: RowIndex, T: Item>(&self, indices: &[I], rows: &[T]) -> Result<()> {
        let list = self.list::<I>(indices.as_ptr() as u64, indices.len(), size_of_val(rows))?;
        // SAFETY: the indices and the input are these slices, and `rows` has one for each index.
        unsafe { self.scatter_raw(list, Input::host(rows.as_ptr() as u64), true) }
    }

    /// Writes `rows` to those that `indices` name, by a kernel on `stream`, and waits for it. Later gathers
    /// see the rows, with no flush.
    pub fn scatter<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        indices: &impl DevicePtr<I>,
        rows: &impl DevicePtr<T>,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), (first, _read)) = (Gpu::of(stream)?, indices.device_ptr(stream));
        let list = self.list::<I>(first, indices.len(), rows.num_bytes())?;
        let (address, _use) = rows.device_ptr(stream);
        // SAFETY: `rows` has one for each index, and cudarc keeps both slices for the work on the stream.
        unsafe { self.scatter_raw(list, Input::device(gpu, handle, address), true) }
    }

    /// Scatters from any memory, as [`Table::gather_raw`] gathers into it.
    ///
    /// # Safety
    /// As for that, but the rows need only be readable.
    pub unsafe fn scatter_raw(&self, indices: Indices, rows: Input, check: bool) -> Result<()> {
        let table = self.open.get()?;
        // SAFETY: the caller's promise.
        unsafe { table.drive.shared.get()?.write(&table.state, Batch::Rows(indices), rows, check) }
    }

    /// Waits for unchecked scatters, and moves the drive's writes to stable storage. It also returns the
    /// table's pending failure, or that of any write to the drive that no call has returned.
    pub fn flush(&self) -> Result<()> {
        let table = self.open.get()?;
        table.drive.shared.get()?.flush(&table.state)
    }

    /// Waits for the gathers of all tables on its drive, and returns this table's first failure. If any
    /// is in a CUDA graph, it waits for the replays so far, and readies the graph for more replays.
    pub fn check(&self) -> Result<()> {
        let table = self.open.get()?;
        table.drive.shared.get()?.check(&table.state)
    }

    /// What its cache has done so far, on all devices together. It is an error if it has none.
    pub fn cache_counts(&self) -> Result<ArrayCounts> {
        let table = self.open.get()?;
        if table.state.cache_bytes.is_none() {
            return Err(error!(Usage, "the table has no cache"));
        }
        let drive = table.drive.shared.get()?;
        let mut all = drive.host_slot_counts(&table.state)?;
        for runner in drive.readers_of(&table.state)? {
            let counts = runner.cache_counts()?;
            all.hits += counts.hits;
            all.misses += counts.misses;
            all.evictions += counts.evictions;
        }
        Ok(all)
    }

    /// The path of its gathers on a GPU, why it was chosen, and any warnings.
    pub fn info(&self) -> Result<Info> {
        let table = self.open.get()?;
        let drive = table.drive.shared.get()?;
        let latest = drive.readers_of(&table.state)?.pop();
        let unused = || Ok(drive.source.info(Some(Info::unused(drive.storage()))));
        latest.map_or_else(unused, |runner| runner.info())
    }

    /// Where its rows have come from, in the gathers that have ended.
    pub fn stats(&self) -> Result<Stats> {
        let table = self.open.get()?;
        let drive = table.drive.shared.get()?;
        let mut served =
            table.state.host_counts.as_ref().map(|counts| *counts.lock()).unwrap_or_default();
        let mut hits = 0;
        for runner in drive.readers_of(&table.state)? {
            served += runner.served(&table.state)?;
            hits += runner.cache_counts()?.hits;
        }
        Ok(Stats {
            gpu_cache: hits * self.row_size(),
            page_cache: served.cached,
            drive: served.fetched,
            pinned: drive.source.coherence.pins().map_or(0, Pins::pinned_bytes),
        })
    }

    /// Reads it into the page cache now, if it is in a file. It fails if it does not fit.
    ///
    /// As far as [`OpenOptions::pin`](crate::OpenOptions::pin) allows, it also pins the table, for `gpu` or
    /// else for one that has gathered from it.
    pub fn warm(&self, gpu: Option<&Gpu>) -> Result<()> {
        let table = self.open.get()?;
        let drive = table.drive.shared.get()?;
        let Some(warmer) = &drive.source.coherence.warmer else { return Ok(()) };
        let used = drive.readers_of(&table.state)?.pop().map(|it| it.device()).transpose()?;
        drive.source.coherence.refresh_unverified()?;
        warmer.warm(gpu.map(|gpu| &gpu.0).or(used.as_ref()).map(pinner), &table.state.rows.range())
    }

    /// Waits for its gathers, frees its cache, and returns its first failure. Closing again does
    /// nothing.
    pub fn close(&self) -> Result<()> {
        self.open.close(|OpenTable { drive, state }| {
            let Some(drive) = drive.shared.get_if_open()? else { return Ok(()) };
            drive.finish_table(state)
        })
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("rows", &self.rows())
            .field("row_size", &self.row_size())
            .finish()
    }
}
