//! A CPU thread's queue pair on each member of a stripe, or on the one drive.

use std::time::Duration;

use super::{Namespace, PairOptions, QueuePair, StripePipeline};
use crate::{Result, dma::Mapping, spec::io};

/// Queue pairs that act as one. Each `data` has every member's view of one buffer.
pub struct StripeQueue {
    namespace: Namespace,
    pairs: Vec<QueuePair>,
}

impl StripeQueue {
    /// Queues in host memory with any free ids.
    pub fn new(namespace: &Namespace, depth: u32, timeout: Duration) -> Result<Self> {
        Self::of(namespace, |member| {
            QueuePair::with_options(member, PairOptions { id: None, depth, timeout, peer_sq: None })
        })
    }

    /// Has `make` create each member's.
    pub fn of(
        namespace: &Namespace,
        make: impl FnMut(&Namespace) -> Result<QueuePair>,
    ) -> Result<Self> {
        let pairs = namespace.members().iter().map(make).collect::<Result<_>>()?;
        Ok(Self { namespace: namespace.clone(), pairs })
    }

    /// How many requests can be in flight.
    pub fn depth(&self) -> u32 {
        self.pairs.iter().map(QueuePair::depth).min().unwrap_or(0)
    }

    /// Each member's own.
    pub fn pairs(&mut self) -> &mut [QueuePair] {
        &mut self.pairs
    }

    /// Starts a series of requests on `data`.
    pub fn pipeline<'a>(&'a mut self, data: &'a [Mapping]) -> Result<StripePipeline<'a>> {
        assert_eq!(data.len(), self.pairs.len(), "the buffer is another drive's");
        // All before any is in use: making a queue allocates, which a running `emu-gpu` may block.
        self.pairs.iter_mut().try_for_each(QueuePair::revive)?;
        let (depth, timeout) = (self.depth(), self.pairs[0].timeout);
        let members = self.pairs.iter_mut().zip(data);
        let members = members.map(|(pair, data)| Ok((pair.depth(), pair.pipeline(data)?)));
        Ok(StripePipeline::new(&self.namespace, members.collect::<Result<_>>()?, depth, timeout))
    }

    /// Reads `blocks` blocks from `block` into `data` at `offset`, a multiple of 4.
    pub fn read(&mut self, block: u64, blocks: u64, data: &[Mapping], offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::READ, block, blocks, offset)
    }

    /// The opposite transfer.
    pub fn write(&mut self, block: u64, blocks: u64, data: &[Mapping], offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::WRITE, block, blocks, offset)
    }

    /// Moves completed writes to stable storage, on every member even after one has failed to.
    pub fn flush(&mut self) -> Result<()> {
        self.pairs.iter_mut().map(QueuePair::flush).fold(Ok(()), Result::and)
    }
}
