//! The two gather kernels. One reads every row through a slot for each thread, and one has a cache.

use std::sync::Arc;

use super::{Key, TableState, sys};
use crate::{
    Result,
    cuda::{DeviceMemory, Grid, Kernel, Launch, Program, Stream},
    dma::Length,
    queue::{Buffer, GpuQueues},
    runtime::{array::cache::Cache, range_lock::RangeLocks},
    volume::Selection,
};

/// The kernel that reads every row.
pub const GATHER: Program =
    crate::program!(nvm_gather_rows, "", "kernel.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that has a cache.
pub const CACHED_GATHER: Program =
    crate::program!(nvm_gather_cached, "", "cached.cu", ["indices.cuh", "kernel.h"]);

/// Hits need more threads to fill the GPU's memory bus than misses do to fill the link.
const CACHED_THREADS: u64 = 65536;

enum Variant {
    Plain(Kernel<sys::nvm_gather_params>),
    Cached(Kernel<sys::nvm_gather_cached_params>, Box<Cache>),
}

/// The memory that one running gather without a cache has to itself.
pub struct Scratch {
    slots: Buffer,
    progress: DeviceMemory,
}

pub struct GatherKernel {
    variant: Variant,
    read_bytes: u64,
    threads: u64,
}

impl GatherKernel {
    pub fn load(
        key: Key,
        queues: &GpuQueues,
        locks: &Arc<RangeLocks>,
        table: &TableState,
    ) -> Result<Self> {
        let (device, defines) = (&**queues.device(), queues.defines());
        let (variant, threads) = match table.cache_shape(queues.volume()) {
            Some(shape) => {
                let cache = Box::new(Cache::new(queues, locks, &shape, 0, None)?);
                // Threads that outnumber the lines would only wait for each other.
                let most = CACHED_THREADS.min(device.info().resident_threads.into());
                let threads = (cache.slots() / 2).min(most).next_multiple_of(32);
                (Variant::Cached(Kernel::load(device, &CACHED_GATHER, defines)?, cache), threads)
            }
            None => {
                let threads = key.queue_config(device.info(), queues.volume()).threads;
                (Variant::Plain(Kernel::load(device, &GATHER, defines)?), threads)
            }
        };
        Ok(Self { variant, read_bytes: key.read_bytes, threads })
    }

    pub fn cache(&self) -> Option<&Cache> {
        if let Variant::Cached(_, cache) = &self.variant { Some(cache) } else { None }
    }

    pub fn scratch(&self, queues: &GpuQueues) -> Result<Option<Scratch>> {
        if self.cache().is_some() {
            return Ok(None);
        }
        let progress = DeviceMemory::new(
            queues.device(),
            Length(size_of::<sys::nvm_gather_progress>() as u64),
        )?;
        Ok(Some(Scratch {
            slots: queues.buffer(Length(self.threads * self.read_bytes))?,
            progress,
        }))
    }

    /// Puts a gather on `stream`, and adds its launches to `launches` even if it then fails.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. Until the launches have ended, all that the
    /// arguments name must stay allocated, and no other gather may use `scratch` or the record `fault`.
    pub unsafe fn launch(
        &self,
        queues: &GpuQueues,
        (scratch, fault): (Option<&Scratch>, u64),
        selection: &Selection,
        stream: Stream,
        launches: &mut Vec<Box<dyn Launch>>,
    ) -> Result<()> {
        let Selection { rows, indices, out, out_stride } = *selection;
        // Even a row of no bytes has a piece, which checks its index.
        let unit =
            if self.cache().is_some() { self.read_bytes } else { queues.volume().block_bytes() };
        let row_pieces = rows.widest_span(unit).div_ceil(self.read_bytes).max(1);
        let pieces = Length::product("the batch", &[selection.count(), row_pieces])?.0;
        let mut gather = sys::nvm_gather_params {
            drive: queues.descriptor(),
            slots: scratch.map(|scratch| scratch.slots.descriptor()).unwrap_or_default(),
            slot_bytes: self.read_bytes,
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
            warps: pieces.min(self.threads).div_ceil(32),
            progress: scratch.map_or(0, |scratch| scratch.progress.address()),
            fault,
        };
        // A GPU with a display ends a kernel that runs for seconds, so there each thread reads once.
        let share = if queues.device().info().watchdog { self.threads } else { pieces };
        let grid = Grid::covering(32 * gather.warps as u32);
        while gather.end_piece < pieces {
            gather.first_piece = gather.end_piece;
            gather.end_piece += share.min(pieces - gather.first_piece);
            // SAFETY: the caller's promise, and each kernel gets its own structure.
            launches.push(unsafe {
                match &self.variant {
                    Variant::Plain(kernel) => kernel.launch(stream, grid, &gather),
                    Variant::Cached(kernel, cache) => {
                        let array = cache.descriptor();
                        kernel.launch(
                            stream,
                            grid,
                            &sys::nvm_gather_cached_params { gather, array },
                        )
                    }
                }
            }?);
        }
        Ok(())
    }
}
