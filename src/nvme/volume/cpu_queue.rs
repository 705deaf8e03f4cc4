//! The queue through which one CPU thread uses a volume.

use std::{slice, time::Duration};

use super::{Member, Pipeline, Volume};
use crate::{
    Result,
    nvme::{
        dma::{DmaMemory, Length, Mapping, Memory},
        driver::QueuePair,
        spec::{Command, Completion, io},
    },
};

/// Larger commands gain nothing, and each CID has a PRP list for this much.
const LARGEST_COMMAND: u64 = 4 << 20;

/// A queue pair on each member of a volume. Each `data` has every member's view of one buffer. No
/// call returns while a drive may still touch that buffer.
pub struct CpuQueue {
    volume: Volume,
    pairs: Vec<QueuePair>,
    timeout: Duration,
}

impl CpuQueue {
    /// Queue pairs in host memory with any free ids. A completion may take `timeout`.
    pub fn new(volume: &Volume, depth: u32, timeout: Duration) -> Result<Self> {
        Self::placed(volume, None, depth, timeout, |_, _| Ok(None))
    }

    /// Makes a queue with a given id. `place_sq` may allocate each SQ in another device's memory.
    pub fn placed(
        volume: &Volume,
        id: Option<u16>,
        depth: u32,
        timeout: Duration,
        place_sq: impl Fn(&Member, Length) -> Result<Option<DmaMemory<dyn Memory>>>,
    ) -> Result<Self> {
        let max_bytes = Self::max_transfer(volume);
        let pairs = volume.members().iter().map(|member| {
            QueuePair::new(&member.namespace, id, depth, max_bytes, |length| {
                place_sq(member, length)
            })
        });
        Ok(Self { volume: volume.clone(), pairs: pairs.collect::<Result<_>>()?, timeout })
    }

    /// The most bytes in one request.
    pub fn max_transfer(volume: &Volume) -> u64 {
        volume.max_transfer().min(LARGEST_COMMAND)
    }

    /// How many requests can be in flight.
    pub fn depth(&self) -> u32 {
        self.pairs.iter().map(QueuePair::depth).min().unwrap_or(0)
    }

    /// Starts a series of requests on `data`.
    pub fn pipeline<'a>(&'a mut self, data: &'a [Mapping]) -> Result<Pipeline<'a>> {
        assert_eq!(data.len(), self.pairs.len(), "the buffer is another volume's");
        let max_bytes = Self::max_transfer(&self.volume);
        Pipeline::begin(&self.volume, &mut self.pairs, data, max_bytes, self.timeout)
    }

    /// Reads `blocks` blocks from `lba` into `data` at `offset`, a multiple of 4.
    pub fn read(&mut self, lba: u64, blocks: u64, data: &[Mapping], offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::READ, lba, blocks, offset)
    }

    /// The opposite transfer.
    pub fn write(&mut self, lba: u64, blocks: u64, data: &[Mapping], offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::WRITE, lba, blocks, offset)
    }

    /// Runs any command on the first member.
    ///
    /// # Safety
    /// As for [`QueuePair::exchange`].
    pub unsafe fn exchange(&mut self, command: Command, timeout: Duration) -> Result<Completion> {
        // SAFETY: the caller's promise. A pipeline leaves its queues idle.
        unsafe { self.pairs[0].exchange(command, timeout) }
    }

    /// Moves completed writes to stable storage, on every member even after one has failed to.
    pub fn flush(&mut self) -> Result<()> {
        let flush = |(member, pair): (&Member, _)| {
            let alone = Volume::from(member.clone());
            Pipeline::begin(&alone, slice::from_mut(pair), &[], 0, self.timeout)?.flush()
        };
        self.volume.members().iter().zip(&mut self.pairs).map(flush).fold(Ok(()), Result::and)
    }
}
