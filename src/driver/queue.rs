//! An I/O queue pair that a CPU thread drives.

use std::time::Duration;

use super::{Namespace, PeerRing, Pipeline, QueueSet, RingShape, ring::Rings};
use crate::{
    Result,
    dma::{Contiguity, Length, Mapping, Region, prp},
    spec::{Command, PAGE, io},
};

/// Larger commands gain nothing, and each id has a list of this reach.
const LARGEST_COMMAND: u64 = 4 << 20;
/// A page of completions. The room beyond the depth saves that many doorbells.
const LEAST_CQ_ENTRIES: u32 = 256;

/// Allocates a submission ring of this length in another device's memory.
pub type PlaceRing<'a> = &'a dyn Fn(Length) -> Result<Box<dyn PeerRing>>;

/// How to make a queue pair.
#[derive(Clone, Copy)]
pub struct PairOptions<'a> {
    /// Its id, or any that is free.
    pub id: Option<u16>,
    /// Commands in flight. It gets fewer if the controller or the memory allows no more.
    pub depth: u32,
    /// How long to wait for a completion.
    pub timeout: Duration,
    /// Where the submission ring goes, if not in host memory.
    pub peer_sq: Option<PlaceRing<'a>>,
}

/// What an id is doing.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub block: u64,
    pub blocks: u32,
    pub opcode: u8,
    pub in_flight: bool,
    /// While it is free, the id that was freed before it.
    pub next_free: u16,
}

/// A queue pair on one namespace. No call returns while the drive may still touch its memory.
pub struct QueuePair {
    set: QueueSet,
    pub(super) rings: Rings,
    pub(super) lists: Region,
    pub(super) namespace: Namespace,
    pub(super) timeout: Duration,
    pub(super) max_blocks: u32,
    pub(super) list_bytes: u64,
    /// The top of a stack, so that the id used last, whose memory is in the cache, is used next. It
    /// is the depth when none is free.
    pub(super) first_free: u16,
    pub(super) in_flight: u32,
    pub(super) slots: Vec<Slot>,
}

impl QueuePair {
    /// A queue in host memory with any free id.
    pub fn new(namespace: &Namespace, depth: u32, timeout: Duration) -> Result<Self> {
        Self::with_options(namespace, PairOptions { id: None, depth, timeout, peer_sq: None })
    }

    /// Creates it on the controller.
    pub fn with_options(namespace: &Namespace, options: PairOptions<'_>) -> Result<Self> {
        if namespace.striping().is_some() {
            let name = namespace.name();
            return Err(crate::error!(Usage, "{name} is several drives, and this needs one"));
        }
        let controller = namespace.controller();
        let set = match options.id {
            Some(id) => QueueSet::reserve_id(controller, id),
            None => QueueSet::reserve(controller, 1),
        }?;
        let most = controller.capabilities().max_entries;
        let sq_entries = options.depth.saturating_add(1).clamp(2, most);
        let cq_entries = (2 * sq_entries).max(LEAST_CQ_ENTRIES).min(most);
        let peer_sq =
            options.peer_sq.map(|place| place(Length(RingShape::submission(sq_entries).stride)));
        let rings = Rings::allocate(
            &controller.registers,
            set.first(),
            sq_entries,
            cq_entries,
            peer_sq.transpose()?,
        )?;
        let max_bytes = Self::max_transfer(namespace);
        let list_bytes = prp::list_bytes(max_bytes);
        let lists =
            Length::product("the PRP lists", &[rings.depth().into(), list_bytes])?.padded(PAGE)?;
        let mut queue = Self {
            set,
            slots: vec![Slot::default(); rings.depth() as usize],
            rings,
            lists: controller.transport().allocate(lists, Contiguity::Any)?,
            namespace: namespace.clone(),
            timeout: options.timeout,
            max_blocks: (max_bytes >> namespace.block_shift()) as u32,
            list_bytes,
            first_free: 0,
            in_flight: 0,
        };
        queue.revive()?;
        Ok(queue)
    }

    /// The most bytes in one command of a queue pair.
    pub fn max_transfer(namespace: &Namespace) -> u64 {
        namespace.max_transfer().min(LARGEST_COMMAND)
    }

    /// How many commands can be in flight.
    pub fn depth(&self) -> u32 {
        self.rings.depth()
    }

    /// Starts a series of commands on `data`.
    pub fn pipeline<'a>(&'a mut self, data: &'a Mapping) -> Result<Pipeline<'a>> {
        self.revive()?;
        Pipeline::begin(self, data)
    }

    /// Reads `blocks` blocks from `block` into `data` at `offset`, a multiple of 4.
    pub fn read(&mut self, block: u64, blocks: u64, data: &Mapping, offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::READ, block, blocks, offset)
    }

    /// The opposite transfer.
    pub fn write(&mut self, block: u64, blocks: u64, data: &Mapping, offset: u64) -> Result<()> {
        self.pipeline(data)?.transfer(io::WRITE, block, blocks, offset)
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.pipeline(&Mapping::empty())?.flush()
    }

    /// Runs one command as it is, but for its id.
    ///
    /// # Safety
    /// The drive will read or write whatever memory the command names.
    pub unsafe fn run_raw(&mut self, command: Command) -> Result<()> {
        let timeout = self.timeout;
        self.pipeline(&Mapping::empty())?.run_alone(command, timeout)
    }

    /// Creates the queue, if it is new or a reset has removed it.
    pub(super) fn revive(&mut self) -> Result<()> {
        if self.set.is_live() {
            return Ok(());
        }
        self.rings.clear();
        for (next, slot) in (1..=u16::MAX).zip(&mut self.slots) {
            *slot = Slot { next_free: next, ..Slot::default() };
        }
        (self.first_free, self.in_flight) = (0, 0);
        let ((sq_entries, cq_entries), addresses) = (self.rings.entries(), self.rings.addresses());
        self.set.create(sq_entries, cq_entries, |_| addresses)
    }
}
