//! Gathering rows into a caller's GPU memory, by indices that stay on the GPU.

#[rustfmt::skip]
mod sys;

use std::{sync::Arc, time::Duration};

use super::{
    Drive, Interrupted, Launcher,
    rows::{Rows, Selection, bad_index},
};
use crate::{
    Result,
    dma::{Guard, Layout, Length, Span},
    gpu::{Buffer, Device, DeviceMemory, Grid, Kernel, Program, QueueOptions, StreamHandle},
};

/// The kernel.
pub const GATHER: Program = crate::program!(nvm_gather, "", "kernel.cu", ["kernel.h"]);

/// Longer rows are read in pieces. A warp copies its lanes' pieces one by one, so larger ones
/// would leave too few warps to fill the link.
const LARGEST_SLOT: u64 = 8 << 10;
/// What each queue has in flight. With more, the bounce pool outgrows the caches of a software
/// controller's threads, and the rate falls.
const BYTES_A_QUEUE: u64 = 512 << 10;
const THREADS_A_QUEUE: u64 = 128;
/// A disk needs many reads in flight, however few CPUs serve it.
const LEAST_QUEUES: u32 = 16;

/// Queues, a kernel and its memory, for rows of about one size.
pub(super) struct Gatherer {
    // First, so that its kernels have ended before their memory is freed.
    launcher: Launcher,
    kernel: Kernel<sys::nvm_gather_params>,
    slots: Buffer,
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

    pub fn new(
        device: &Arc<dyn Device>,
        drive: &Drive,
        slot_bytes: u64,
        timeout: Duration,
    ) -> Result<Self> {
        let queues = u64::from(drive.transport().useful_queues().max(LEAST_QUEUES));
        let threads = queues * (BYTES_A_QUEUE / slot_bytes).min(THREADS_A_QUEUE);
        let threads = threads.next_multiple_of(32).min(device.info().resident_threads.into());
        let options =
            QueueOptions { threads, request_bytes: slot_bytes, timeout, ..QueueOptions::default() };
        let launcher = Launcher::open(device, drive, &options)?;
        let kernel = Kernel::load(&**device, &GATHER, launcher.queues().defines())?;
        let slots = launcher.queues().buffer(Length(threads * slot_bytes))?;
        let mut layout = Layout::default();
        let progress = layout.array::<sys::nvm_gather_progress>(1)?;
        let fault = layout.array::<sys::nvm_gather_fault>(1)?;
        let records = DeviceMemory::new(device, layout.length())?;
        let unchecked = false;
        Ok(Self {
            launcher,
            kernel,
            slots,
            slot_bytes,
            threads,
            records,
            progress,
            fault,
            unchecked,
        })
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
        let Selection { rows, indices, out, out_stride } = *selection;
        // SAFETY: the caller vouches for the stream.
        let drive = unsafe { self.launcher.begin(stream) }?;
        // Even a row of no bytes has a piece, which checks its index.
        let row_pieces = rows.widest_span(1 << drive.block_shift).div_ceil(self.slot_bytes).max(1);
        let pieces = Length::product("the batch", &[selection.count(), row_pieces])?.0;
        let warps = pieces.min(self.threads).div_ceil(32);
        let mut params = sys::nvm_gather_params {
            drive,
            slots: self.slots.descriptor(),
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
                self.kernel.enqueue(stream, grid, &params)?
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
        result.and(indices)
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
