//! The queues of a runner, and the kernel that reads or writes through them.

use std::sync::Arc;

use super::{
    Key,
    key::slot_bytes,
    plan::Plan,
    scratch::{CommandSlots, LaunchList},
    sys,
    work::Work,
};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Program},
    engine::{access::ByteAccess, source::Source},
    nvme::{dma::Length, volume::Rows},
    queue::GpuQueues,
};

/// The kernel that reads every row.
pub const GATHER: Program = crate::program!(
    nvm_gather_commands,
    "",
    "commands.cu",
    ["slots.cuh", "pieces.cuh", "indices.cuh", "kernel.h"]
);
/// The kernel that writes.
pub const SCATTER: Program = crate::program!(
    nvm_scatter_commands,
    "",
    "writes.cu",
    ["slots.cuh", "pieces.cuh", "indices.cuh", "kernel.h"]
);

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

    /// How `rows` are cut into commands.
    pub fn pieces(&self, rows: &Rows) -> sys::nvm_pieces {
        let block = self.queues.volume().block_bytes();
        let (alignment, bytes) = match self.locks {
            None => (block, slot_bytes(rows, block)),
            Some(_) => (self.command_bytes, self.command_bytes),
        };
        // Even a row of no bytes has a piece, which checks its index.
        let per_row = rows.widest_span(alignment).div_ceil(bytes).max(1);
        sys::nvm_pieces { bytes, alignment, per_row }
    }

    /// Gives `params` its slots, and shares its `pieces` among warps.
    fn fit(
        &self,
        params: &mut sys::nvm_gather_params,
        pieces: u64,
        plan: &Plan,
        slots: &mut CommandSlots,
    ) -> Result<()> {
        let (device, at_once) = (self.queues.device(), pieces.min(self.threads));
        // A graph's batches do not change, so its memory needs no room for larger ones.
        let bytes = params.pieces.bytes * if plan.is_captured { at_once } else { self.threads };
        params.slots =
            slots.buffers.reserve(Length(bytes), |length| self.queues.buffer(length))?.descriptor();
        if pieces <= self.threads && params.locks == 0 && !plan.groups_blocks() {
            // A warp copies its pieces one after another, so a small read is spread thinly. Only rows in
            // one warp can share a command, though.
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

    /// Puts the commands of `work` on a stream.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work` names
    /// must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn launch(&self, work: &Work, plan: &Plan, list: &mut LaunchList) -> Result<()> {
        let shape = self.pieces(work.rows);
        let pieces = work.most_pieces(&shape);
        let mut gather = sys::nvm_gather_params {
            batch: work.batch,
            drive: self.queues.descriptor(),
            pieces: shape,
            warps: pieces.min(self.threads).div_ceil(32),
            warp_pieces: 32,
            locks: self.locks.as_ref().map_or(0, DeviceMemory::address),
            ..Default::default()
        };
        self.fit(&mut gather, pieces, plan, &mut list.scratch.slots)?;
        // A GPU with a display ends a kernel that runs for seconds, so there each thread reads once.
        let share = if self.queues.device().info().watchdog { self.threads } else { pieces };
        let grid = Grid::covering(32 * gather.warps as u32);
        while gather.end_piece < pieces {
            gather.first_piece = gather.end_piece;
            gather.end_piece += share.min(pieces - gather.first_piece);
            if plan.is_ranges && gather.end_piece == pieces {
                gather.end_piece = u64::MAX;
            }
            // SAFETY: the caller's promise, and this is the kernel's structure.
            unsafe { list.enqueue(&self.kernel, grid, &gather) }?;
        }
        Ok(())
    }
}
