//! The queues of a runner, and the kernel that reads or writes through them.

use std::sync::Arc;

use super::{Key, key::slot_bytes, sys, work::Work};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Growing, Kernel, Launch, Program, Stream},
    engine::{access::ByteAccess, source::Source},
    nvme::{dma::Length, volume::Rows},
    queue::{Buffer, GpuQueues},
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

/// The memory into which one running batch's commands read.
#[derive(Default)]
pub struct Slots {
    buffers: Growing<Buffer>,
    progress: Option<DeviceMemory>,
    /// Whether the memory serves only one batch, and so needs no room for larger ones.
    pub is_exact: bool,
}

pub struct Commands {
    kernel: Kernel<sys::nvm_gather_params>,
    /// For writes, the windows' locks.
    locks: Option<DeviceMemory>,
    pub queues: GpuQueues,
    pub access: ByteAccess,
    command_bytes: u64,
    threads: u64,
}

impl Commands {
    pub fn program(key: Key) -> &'static Program {
        if key.writes { &SCATTER } else { &GATHER }
    }

    pub fn open(source: &Source, device: &Arc<dyn Device>, key: Key) -> Result<Self> {
        let config = key.queue_config(device.info(), source.storage().volume()?);
        let (threads, program) = (config.threads, Self::program(key));
        source.open_queues(device, config, |mut queues| {
            let access = ByteAccess::new(&mut queues, source.coherence.pins(), false)?;
            let locks =
                || DeviceMemory::small(device, Length(4 * u64::from(sys::NVM_WINDOW_LOCKS)));
            let locks = key.writes.then(locks).transpose()?;
            let kernel = Kernel::load(&**device, program, queues.defines())?;
            Ok(Self { kernel, locks, queues, access, command_bytes: key.command_bytes, threads })
        })
    }

    /// What a piece's bytes on the drive are aligned to, and how many there are.
    pub fn units(&self, rows: &Rows) -> (u64, u64) {
        let volume = self.queues.volume();
        match self.locks {
            None => (volume.block_bytes(), slot_bytes(rows, volume.block_bytes())),
            Some(_) => (self.command_bytes, self.command_bytes),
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
        params.slots =
            slots.buffers.reserve(Length(bytes), |length| self.queues.buffer(length))?.descriptor();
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
    /// names must stay allocated, and no other batch may use `slots`.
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
            locks: self.locks.as_ref().map_or(0, DeviceMemory::address),
            ..Default::default()
        };
        self.fit(&mut gather, pieces, slots)?;
        // A GPU with a display ends a kernel that runs for seconds, so there each thread reads once.
        let share = if self.queues.device().info().watchdog { self.threads } else { pieces };
        let grid = Grid::covering(32 * gather.warps as u32);
        while gather.end_piece < pieces {
            gather.first_piece = gather.end_piece;
            gather.end_piece += share.min(pieces - gather.first_piece);
            if ranges.is_some() && gather.end_piece == pieces {
                gather.end_piece = u64::MAX;
            }
            // SAFETY: the caller's promise, and this is the kernel's structure.
            launches.push(unsafe { self.kernel.enqueue(stream, grid, &gather) }?);
        }
        Ok(())
    }
}
