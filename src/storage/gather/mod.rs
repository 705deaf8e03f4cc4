//! Gathering rows into a caller's GPU memory, by indices that stay on the GPU.

mod source;
#[rustfmt::skip]
mod sys;

use std::{sync::Arc, time::Duration};

use self::source::Source;
pub use self::source::{CACHED_GATHER, GATHER};
use super::{
    Drive, Interrupted, Launcher,
    array::{ArrayShape, Cache, Claims, SMALLEST_LINE},
    rows::{Rows, Selection, bad_index},
};
use crate::{
    Result,
    dma::{Guard, Layout, Length, Span},
    gpu::{Device, DeviceMemory, Grid, QueueOptions, StreamHandle},
};

/// Longer rows are read in pieces. A warp copies its lanes' pieces one by one, so larger ones
/// would leave too few warps to fill the link.
const LARGEST_SLOT: u64 = 8 << 10;
/// What each queue has in flight. With more, the bounce pool outgrows the caches of a software
/// controller's threads, and the rate falls.
const BYTES_A_QUEUE: u64 = 512 << 10;
const THREADS_A_QUEUE: u64 = 128;
/// A disk needs many reads in flight, however few CPUs serve it.
const LEAST_QUEUES: u32 = 16;
/// With longer lines, more of a cache would hold the neighbours of the rows that are wanted.
const LARGEST_LINE: u64 = 4096;
/// Hits need more threads to fill the GPU's memory bus than misses do to fill the link.
const CACHED_THREADS: u64 = 65536;

/// Queues, a kernel and its memory, for rows of about one size.
pub(super) struct Gatherer {
    // First, so that its kernels have ended before their memory is freed.
    launcher: Launcher,
    source: Source,
    slot_bytes: u64,
    threads: u64,
    records: DeviceMemory,
    progress: Span,
    fault: Span,
    /// Whether there has been a launch since the last check.
    unchecked: bool,
}

impl Gatherer {
    /// The size of the slots that suit `rows`.
    pub fn slot_bytes(rows: &Rows, block_bytes: u64) -> u64 {
        rows.widest_span(block_bytes).min(LARGEST_SLOT).next_power_of_two().max(block_bytes)
    }

    /// The array that keeps `rows` in a cache of `cache_bytes`.
    pub fn array(rows: &Rows, cache_bytes: u64, block_bytes: u64) -> ArrayShape {
        let line = 1 << rows.row_bytes.clamp(SMALLEST_LINE, LARGEST_LINE).ilog2();
        ArrayShape {
            offset: rows.offset,
            bytes: Some(rows.count.saturating_mul(rows.row_bytes)),
            cache_bytes,
            line_bytes: Some(block_bytes.max(line)),
            writable: false,
        }
    }

    /// With an array, `slot_bytes` is the size of its lines.
    pub fn new(
        device: &Arc<dyn Device>,
        drive: &Drive,
        slot_bytes: u64,
        array: Option<(&Arc<Claims>, &ArrayShape)>,
        timeout: Duration,
    ) -> Result<Self> {
        let queues = u64::from(drive.transport().useful_queues().max(LEAST_QUEUES));
        let threads = queues * (BYTES_A_QUEUE / slot_bytes).min(THREADS_A_QUEUE);
        let threads = threads.next_multiple_of(32).min(device.info().resident_threads.into());
        let options =
            QueueOptions { threads, request_bytes: slot_bytes, timeout, ..QueueOptions::default() };
        let launcher = Launcher::open(device, drive, &options)?;
        let source = match array {
            Some((claims, shape)) => Source::cached(launcher.queues(), claims, shape)?,
            None => Source::slots(launcher.queues(), Length(threads * slot_bytes))?,
        };
        // Threads that outnumber the lines would only wait for each other.
        let most = CACHED_THREADS.min(device.info().resident_threads.into());
        let threads = (source.cache())
            .map_or(threads, |cache| (cache.slots() / 2).min(most).next_multiple_of(32));
        let mut layout = Layout::default();
        let progress = layout.array::<sys::nvm_gather_progress>(1)?;
        let fault = layout.array::<sys::nvm_gather_fault>(1)?;
        let records = DeviceMemory::new(device, layout.length())?;
        let unchecked = false;
        Ok(Self { launcher, source, slot_bytes, threads, records, progress, fault, unchecked })
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.source.cache()
    }

    /// Puts a gather on `stream`. It runs after the earlier ones, whose slots it takes over.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. The indices and the output must be the device's
    /// memory for as long as `memory` lives.
    pub unsafe fn start(
        &mut self,
        selection: &Selection,
        stream: StreamHandle,
        memory: Guard,
    ) -> Result<()> {
        let Selection { rows, indices, out, out_stride, .. } = *selection;
        self.cache().map_or(Ok(()), Cache::check_current)?;
        // SAFETY: the caller vouches for the stream.
        let drive = unsafe { self.launcher.begin(stream) }?;
        // Even a row of no bytes has a piece, which checks its index.
        let unit = if self.cache().is_some() { self.slot_bytes } else { 1 << drive.block_shift };
        let row_pieces = rows.widest_span(unit).div_ceil(self.slot_bytes).max(1);
        let pieces = Length::product("the batch", &[selection.count(), row_pieces])?.0;
        let warps = pieces.min(self.threads).div_ceil(32);
        let mut params = sys::nvm_gather_params {
            drive,
            slots: Default::default(),
            slot_bytes: self.slot_bytes,
            offset: rows.offset,
            row_bytes: rows.row_bytes,
            rows: rows.count,
            row_pieces,
            first_piece: 0,
            end_piece: 0,
            indices: indices.map_or(0, |indices| indices.address),
            index_stride: indices.map_or(0, |indices| indices.stride as u64),
            index_bytes: indices.map_or(0, |indices| indices.bytes),
            index_signed: indices.is_some_and(|indices| indices.signed).into(),
            out,
            out_stride,
            warps,
            progress: self.records.address() + self.progress.offset,
            fault: self.records.address() + self.fault.offset,
        };
        // A GPU with a display ends a kernel that runs for seconds, so there each thread reads once.
        let has_watchdog = self.launcher.queues().device().info().watchdog;
        let share = if has_watchdog { self.threads } else { pieces };
        let (grid, memory) = (Grid::covering(32 * warps as u32), Arc::new(memory));
        self.unchecked = true;
        while params.end_piece < pieces {
            params.first_piece = params.end_piece;
            params.end_piece += share.min(pieces - params.first_piece);
            // SAFETY: the caller vouches for the stream, and this is the kernel's structure. It names
            // the caller's memory, which `memory` keeps, and ours, which outlives the launcher.
            let launch = unsafe {
                self.launcher.order(stream)?;
                self.source.enqueue(stream, grid, params)?
            };
            self.launcher.note(launch, Box::new(memory.clone()));
        }
        Ok(())
    }

    /// Waits for the gathers since the last check, and says what went wrong in them.
    pub fn check(&mut self, interrupted: Interrupted<'_>) -> Result<()> {
        let result = self.launcher.check(interrupted);
        if !std::mem::take(&mut self.unchecked) {
            return result;
        }
        // Taken whatever the result, so that it cannot be blamed on a later gather.
        let indices = self.take_fault();
        result.and(indices).and(self.cache().map_or(Ok(()), Cache::take_fault))
    }

    fn take_fault(&self) -> Result<()> {
        let mut fault = sys::nvm_gather_fault::default();
        self.records.download(self.fault.offset, &mut fault)?;
        if fault.count == 0 {
            return Ok(());
        }
        self.records.fill(self.fault.offset, self.fault.length.0, 0)?;
        let index =
            if fault.is_signed == 0 { fault.index.into() } else { (fault.index as i64).into() };
        Err(bad_index(index, fault.position, fault.rows))
    }
}
