//! The queues of a gatherer, and the kernel that reads through them: into slots, or into a cache.

use std::sync::Arc;

use super::{Key, TableState, plan::slot_bytes, sys};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Launch, Program, Stream},
    dma::Length,
    queue::{Buffer, GpuQueues},
    runtime::{access::ByteAccess, array::cache::Cache, source::Source},
    volume::Rows,
};

/// The kernel that reads every row.
pub const GATHER: Program =
    crate::program!(nvm_gather_commands, "", "commands.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that has a cache.
pub const CACHED_GATHER: Program =
    crate::program!(nvm_gather_cached, "", "cached.cu", ["indices.cuh", "kernel.h"]);

/// Hits need more threads to fill the GPU's memory bus than misses do to fill the link.
const CACHED_THREADS: u64 = 65536;

enum Variant {
    Plain(Kernel<sys::nvm_gather_params>),
    Cached(Kernel<sys::nvm_gather_cached_params>, Box<Cache>),
}

/// The memory that one running gather without a cache has to itself. Each buffer is larger than the
/// one before. Those stay, since freeing would wait for the GPU.
#[derive(Default)]
pub struct Slots {
    buffers: Vec<Buffer>,
    progress: Option<DeviceMemory>,
    /// Whether it serves only one gather, and so needs no room for larger ones.
    pub is_exact: bool,
}

pub struct Reader {
    variant: Variant,
    pub queues: GpuQueues,
    pub access: ByteAccess,
    line_bytes: u64,
    threads: u64,
}

impl Reader {
    pub fn open(
        source: &Source,
        device: &Arc<dyn Device>,
        key: Key,
        table: &TableState,
    ) -> Result<Self> {
        let config = key.queue_config(device.info(), &source.volume);
        let mut queues = source.open_queues(device, config.clone())?;
        let access = ByteAccess::new(&mut queues, source.tier.as_ref(), false)?;
        let defines = queues.defines();
        let (variant, threads) = match table.cache_shape(&source.volume) {
            Some(shape) => {
                let cache = Box::new(Cache::new(&queues, &source.locks, &shape, 0, None)?);
                // Threads that outnumber the lines would only wait for each other.
                let most = CACHED_THREADS.min(device.info().resident_threads.into());
                let threads = (cache.slots() / 2).min(most).next_multiple_of(32);
                (Variant::Cached(Kernel::load(&**device, &CACHED_GATHER, defines)?, cache), threads)
            }
            None => (Variant::Plain(Kernel::load(&**device, &GATHER, defines)?), config.threads),
        };
        Ok(Self { variant, queues, access, line_bytes: key.read_bytes, threads })
    }

    pub fn cache(&self) -> Option<&Cache> {
        if let Variant::Cached(_, cache) = &self.variant { Some(cache) } else { None }
    }

    /// Gives `params` its slots, and shares its `pieces` among warps.
    fn fit(
        &self,
        params: &mut sys::nvm_gather_params,
        pieces: u64,
        slots: &mut Slots,
    ) -> Result<()> {
        let (device, at_once) = (self.queues.device(), pieces.min(self.threads));
        let bytes = params.slot_bytes * if slots.is_exact { at_once } else { self.threads };
        if slots.buffers.last().is_none_or(|last| last.descriptor().bytes < bytes) {
            slots.buffers.push(self.queues.buffer(Length(bytes))?);
        }
        params.slots = slots.buffers[slots.buffers.len() - 1].descriptor();
        if pieces <= self.threads {
            // A warp copies its pieces one after another, so a small batch is spread thinly.
            let warps = u64::from(device.info().resident_threads).div_ceil(256);
            params.warp_pieces = pieces.div_ceil(warps).min(32);
            params.warps = pieces.div_ceil(params.warp_pieces);
            return Ok(());
        }
        let length = Length(size_of::<sys::nvm_gather_progress>() as u64);
        let progress =
            slots.progress.take().map_or_else(|| DeviceMemory::small(device, length), Ok)?;
        params.progress = slots.progress.insert(progress).address();
        Ok(())
    }

    /// Puts the reads of `batch` on `stream`, and adds their launches to `launches` even if it then
    /// fails.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. Until the launches have ended, all that `batch`
    /// names must stay allocated, and no other gather may use `slots`.
    pub unsafe fn launch(
        &self,
        batch: &sys::nvm_gather_batch,
        slots: &mut Slots,
        stream: Stream,
        launches: &mut Vec<Box<dyn Launch>>,
    ) -> Result<()> {
        let rows = Rows { offset: batch.offset, row_bytes: batch.row_bytes, count: batch.rows };
        let volume = self.queues.volume();
        let (unit, slot_bytes) = match self.cache() {
            Some(_) => (self.line_bytes, self.line_bytes),
            None => (volume.block_bytes(), slot_bytes(&rows, volume)),
        };
        // Even a row of no bytes has a piece, which checks its index.
        let row_pieces = rows.widest_span(unit).div_ceil(slot_bytes).max(1);
        let pieces = Length::product("the batch", &[batch.count, row_pieces])?.0;
        let mut gather = sys::nvm_gather_params {
            batch: *batch,
            drive: self.queues.descriptor(),
            slot_bytes,
            row_pieces,
            warps: pieces.min(self.threads).div_ceil(32),
            warp_pieces: 32,
            ..Default::default()
        };
        if self.cache().is_none() {
            self.fit(&mut gather, pieces, slots)?;
        }
        // A GPU with a display ends a kernel that runs for seconds, so there each thread reads once.
        let share = if self.queues.device().info().watchdog { self.threads } else { pieces };
        let grid = Grid::covering(32 * gather.warps as u32);
        while gather.end_piece < pieces {
            gather.first_piece = gather.end_piece;
            gather.end_piece += share.min(pieces - gather.first_piece);
            // SAFETY: the caller's promise, and each kernel gets its own structure.
            launches.push(unsafe {
                match &self.variant {
                    Variant::Plain(kernel) => kernel.enqueue(stream, grid, &gather),
                    Variant::Cached(kernel, cache) => {
                        let params =
                            sys::nvm_gather_cached_params { gather, array: cache.descriptor() };
                        kernel.enqueue(stream, grid, &params)
                    }
                }
            }?);
        }
        Ok(())
    }
}
