//! The queues of a gatherer, and the kernel that uses them: for slots, or for a cache.

use std::sync::Arc;

use super::{
    Key, TableState,
    plan::slot_bytes,
    sys,
    work::{Operation, Work},
};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Launch, Program, Stream},
    dma::Length,
    queue::{Buffer, GpuQueues},
    runtime::{access::ByteAccess, array::cache::Cache, source::Source},
    volume::Rows,
};

/// The kernel that reads every row.
pub const GATHER: Program = crate::program!(
    nvm_gather_commands,
    "",
    "commands.cu",
    ["pieces.cuh", "indices.cuh", "kernel.h"]
);
/// The kernel that writes.
pub const SCATTER: Program = crate::program!(
    nvm_scatter_commands,
    "",
    "writes.cu",
    ["pieces.cuh", "indices.cuh", "kernel.h"]
);
/// The kernel that takes written rows out of a cache.
pub const EVICT: Program =
    crate::program!(nvm_scatter_evict, "", "evict.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that has a cache.
pub const CACHED_GATHER: Program =
    crate::program!(nvm_gather_cached, "", "cached.cu", ["indices.cuh", "kernel.h"]);

/// Hits need more threads to fill the GPU's memory bus than misses do to fill the link.
const CACHED_THREADS: u64 = 65536;

enum Variant {
    Plain(Kernel<sys::nvm_gather_params>),
    /// With the windows' locks.
    Writes(Kernel<sys::nvm_gather_params>, DeviceMemory),
    Cached {
        gather: Kernel<sys::nvm_gather_cached_params>,
        /// Only a writable drive has it.
        evict: Option<Kernel<sys::nvm_gather_cached_params>>,
        cache: Box<Cache>,
    },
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

pub struct Commands {
    variant: Variant,
    pub queues: GpuQueues,
    pub access: ByteAccess,
    command_bytes: u64,
    threads: u64,
}

impl Commands {
    pub fn open(
        source: &Source,
        device: &Arc<dyn Device>,
        key: Key,
        table: &TableState,
    ) -> Result<Self> {
        let config = key.queue_config(device.info(), &source.volume);
        let threads = config.threads;
        source.open_queues(device, config, |queues| Self::on(queues, source, key, table, threads))
    }

    /// `threads` is the number that the queues were planned for.
    fn on(
        mut queues: GpuQueues,
        source: &Source,
        key: Key,
        table: &TableState,
        threads: u64,
    ) -> Result<Self> {
        let access = ByteAccess::new(&mut queues, source.tier.as_ref(), false)?;
        let (device, defines) = (queues.device(), queues.defines());
        let (variant, threads) = match table.cache_shape(&source.volume) {
            _ if key.writes => {
                let locks =
                    DeviceMemory::small(device, Length(4 * u64::from(sys::NVM_WINDOW_LOCKS)))?;
                (Variant::Writes(Kernel::load(&**device, &SCATTER, defines)?, locks), threads)
            }
            Some(shape) => {
                let cache = Box::new(Cache::new(&queues, &source.locks, &shape, 0, None)?);
                // Threads that outnumber the lines would only wait for each other.
                let most = CACHED_THREADS.min(device.info().resident_threads.into());
                let threads = (cache.slots() / 2).min(most).next_multiple_of(32);
                let load = |program| Kernel::load(&**device, program, defines);
                let evict = source.volume.is_writable().then(|| load(&EVICT)).transpose()?;
                (Variant::Cached { gather: load(&CACHED_GATHER)?, evict, cache }, threads)
            }
            None => (Variant::Plain(Kernel::load(&**device, &GATHER, defines)?), threads),
        };
        Ok(Self { variant, queues, access, command_bytes: key.command_bytes, threads })
    }

    pub fn cache(&self) -> Option<&Cache> {
        if let Variant::Cached { cache, .. } = &self.variant { Some(cache) } else { None }
    }

    /// What a piece's bytes on the drive are aligned to, and how many there are.
    pub fn units(&self, rows: &Rows) -> (u64, u64) {
        let volume = self.queues.volume();
        match self.variant {
            Variant::Plain(_) => (volume.block_bytes(), slot_bytes(rows, volume)),
            _ => (self.command_bytes, self.command_bytes),
        }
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
        if pieces <= self.threads && params.locks == 0 {
            // A warp copies its pieces one after another, so a small read is spread thinly.
            let warps = u64::from(device.info().resident_threads).div_ceil(256);
            params.warp_pieces = pieces.div_ceil(warps).min(32);
        }
        // The pieces of ranges may be more than was thought, and a warp then takes several turns.
        if params.batch.ranges != 0 {
            params.warp_pieces = params.warp_pieces.min(at_once);
            params.warps = at_once / params.warp_pieces;
        } else if pieces <= self.threads {
            params.warps = pieces.div_ceil(params.warp_pieces);
            return Ok(());
        }
        let length = Length(size_of::<sys::nvm_gather_progress>() as u64);
        let progress =
            slots.progress.take().map_or_else(|| DeviceMemory::small(device, length), Ok)?;
        params.progress = slots.progress.insert(progress).address();
        Ok(())
    }

    /// Puts the commands of `work` on `stream`, and adds their launches to `launches` even if it then
    /// fails.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. Until the launches have ended, all that `work`
    /// names must stay allocated, and no other gather may use `slots`.
    pub unsafe fn launch(
        &self,
        work: &Work,
        slots: &mut Slots,
        stream: Stream,
        launches: &mut Vec<Box<dyn Launch>>,
    ) -> Result<()> {
        let (Work { batch, rows, ranges, .. }, (alignment, slot_bytes)) =
            (*work, self.units(work.rows));
        // Even a row of no bytes has a piece, which checks its index.
        let row_pieces = rows.widest_span(alignment).div_ceil(slot_bytes).max(1);
        let pieces = match ranges {
            // Only the GPU knows. This is the most, unless ranges overlap.
            Some(ranges) => 2 * batch.count + ranges.capacity.min(rows.row_bytes) / slot_bytes,
            None => Length::product("the batch", &[batch.count, row_pieces])?.0,
        };
        let mut gather = sys::nvm_gather_params {
            batch,
            drive: self.queues.descriptor(),
            slot_bytes,
            alignment,
            row_pieces,
            warps: pieces.min(self.threads).div_ceil(32),
            warp_pieces: 32,
            locks: if let Variant::Writes(_, locks) = &self.variant { locks.address() } else { 0 },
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
            if ranges.is_some() && gather.end_piece == pieces {
                gather.end_piece = u64::MAX;
            }
            // SAFETY: the caller's promise, and each kernel gets its own structure.
            launches.push(unsafe {
                match &self.variant {
                    Variant::Plain(kernel) | Variant::Writes(kernel, _) => {
                        kernel.enqueue(stream, grid, &gather)
                    }
                    Variant::Cached { gather: read, evict, cache } => {
                        let kernel = evict
                            .as_ref()
                            .filter(|_| work.operation == Operation::Evict)
                            .unwrap_or(read);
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
