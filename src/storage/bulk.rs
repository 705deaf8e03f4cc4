//! Long reads from a software controller into a caller's GPU memory. Its threads fill one half of
//! a pinned buffer while the GPU's copy engine takes the other, which is faster than a kernel's loads
//! and leaves the multiprocessors free.

use std::{slice, sync::Arc, time::Duration};

use super::{Drive, Interrupted, gather::tune};
use crate::{
    Result,
    dma::{Contiguity, Length, Region},
    driver::{Pipeline, QueuePair},
    error,
    gpu::{Device, Shared},
    spec::{PAGE, io},
};

/// Large enough that the pause between two copies hardly counts.
const HALF: u64 = 16 << 20;
const COMMAND: u64 = 128 << 10;

/// A queue pair for each of the controller's threads, and their buffer.
pub(super) struct Bulk {
    queues: Vec<QueuePair>,
    _pinned: Shared,
    buffer: Region,
    device: Arc<dyn Device>,
    block_shift: u32,
    command_bytes: u64,
    half: u64,
}

impl Bulk {
    pub fn new(device: &Arc<dyn Device>, drive: &Drive, timeout: Duration) -> Result<Self> {
        let half = tune("T_HALF", HALF);
        let (namespace, transport) = (drive.namespace(), drive.transport());
        let command_bytes = tune("T_COMMAND", COMMAND).min(QueuePair::max_transfer(namespace));
        let count = (transport.useful_queues() / 4).max(1);
        let depth = (half / command_bytes).div_ceil(count.into()) as u32;
        let queues = (0..count).map(|_| QueuePair::new(namespace, depth, timeout));
        let queues = queues.collect::<Result<_>>()?;
        let buffer = transport.allocate(Length(2 * half).padded(PAGE)?, Contiguity::Any)?;
        Ok(Self {
            queues,
            _pinned: device.share(&buffer.memory)?,
            buffer,
            device: device.clone(),
            block_shift: namespace.block_shift(),
            command_bytes,
            half,
        })
    }

    /// Reads `bytes` from byte `offset` of the drive.
    ///
    /// # Safety
    /// `out` must be the address of that many bytes of the device, which no other work uses.
    pub unsafe fn read(
        &mut self,
        offset: u64,
        bytes: u64,
        out: u64,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let (shift, end, half, command) =
            (self.block_shift, offset + bytes, self.half, self.command_bytes);
        let pipelines = self.queues.iter_mut().map(|queue| queue.pipeline(&self.buffer.mapping));
        let mut pipelines: Vec<Pipeline<'_>> = pipelines.collect::<Result<_>>()?;
        let upload = |(first, place): (u64, u64)| {
            let (from, to) = (first.max(offset), end.min(first + half));
            let start = self.buffer.memory.pointer(place + (from - first), to - from);
            // SAFETY: no command names this half now, and the caller vouches for the destination.
            unsafe {
                let data = slice::from_raw_parts(start, (to - from) as usize);
                self.device.upload(out + (from - offset), data)
            }
        };
        let mut filled = None;
        let rounds = (offset >> shift << shift..end).step_by(half as usize);
        for (first, place) in rounds.zip([0, half].into_iter().cycle()) {
            let length = half.min(end - first);
            let commands = (0..length).step_by(command as usize);
            for (at, queue) in commands.zip((0..pipelines.len()).cycle()) {
                let blocks = command.min(length - at).div_ceil(1 << shift) as u32;
                pipelines[queue].submit(io::READ, (first + at) >> shift, blocks, place + at)?;
            }
            pipelines.iter_mut().try_for_each(Pipeline::ring)?;
            filled.replace((first, place)).map_or(Ok(()), upload)?;
            for pipeline in &mut pipelines {
                while pipeline.in_flight() > 0 {
                    pipeline.wait()?;
                }
            }
            if interrupted() {
                return Err(error!(Aborted, "interrupted"));
            }
        }
        filled.map_or(Ok(()), upload)
    }
}
