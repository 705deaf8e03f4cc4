//! An I/O queue pair that a CPU thread drives.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Namespace, QueueSet, ring::Rings};
use crate::{
    Error, ErrorKind, Result,
    dma::{Contiguity, Length, Mapping, Region, prp},
    error,
    spec::{Command, Completion, PAGE, io},
};

/// Larger commands gain nothing, and each id has a list of this reach.
const LARGEST_COMMAND: u64 = 4 << 20;

/// A queue pair on one namespace. No call returns while the drive may still touch its memory.
pub struct QueuePair {
    set: QueueSet,
    rings: Rings,
    lists: Region,
    namespace: Namespace,
    timeout: Duration,
    max_bytes: u64,
    list_bytes: u64,
    free_ids: Vec<u16>,
    /// The opcode and block of each id that is in flight.
    in_flight: Vec<Option<(u8, u64)>>,
}

impl QueuePair {
    /// A queue with `depth` commands in flight, or as many as the controller and memory allow.
    pub fn new(namespace: &Namespace, depth: u32, timeout: Duration) -> Result<Self> {
        let controller = namespace.controller();
        let set = QueueSet::reserve(controller, 1)?;
        let entries = depth.saturating_add(1).clamp(2, controller.capabilities().max_entries);
        let rings = Rings::allocate(&controller.registers, set.first(), entries)?;
        let depth = rings.entries() - 1;
        let max_bytes = namespace.max_transfer().min(LARGEST_COMMAND);
        let list_bytes = prp::list_bytes(max_bytes);
        let lists = Length::product("the PRP lists", &[depth.into(), list_bytes])?.padded(PAGE)?;
        let mut queue = Self {
            set,
            rings,
            lists: controller.transport().allocate(lists, Contiguity::Any)?,
            namespace: namespace.clone(),
            timeout,
            max_bytes,
            list_bytes,
            free_ids: Vec::new(),
            in_flight: vec![None; depth as usize],
        };
        queue.revive()?;
        Ok(queue)
    }

    /// How many commands can be in flight.
    pub fn depth(&self) -> u32 {
        self.in_flight.len() as u32
    }

    /// Reads `blocks` blocks from `block` into `data` at `offset`, a multiple of 4.
    pub fn read(&mut self, block: u64, blocks: u64, data: &Mapping, offset: u64) -> Result<()> {
        self.transfer(io::READ, block, blocks, data, offset)
    }

    /// The opposite transfer.
    pub fn write(&mut self, block: u64, blocks: u64, data: &Mapping, offset: u64) -> Result<()> {
        if !self.namespace.is_writable() {
            let what = self.namespace.describe(io::WRITE, block);
            return Err(error!(Invalid, "{what}: the drive was opened for reading only"));
        }
        self.transfer(io::WRITE, block, blocks, data, offset)
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        let flush = Command::flush(self.namespace.id());
        self.run(1, |_, _, _| flush)
    }

    /// Runs one command as it is, but for its id.
    ///
    /// # Safety
    /// The drive will read or write whatever memory the command names.
    pub unsafe fn run_raw(&mut self, command: Command) -> Result<()> {
        self.run(1, |_, _, _| command)
    }

    fn transfer(
        &mut self,
        opcode: u8,
        block: u64,
        blocks: u64,
        data: &Mapping,
        offset: u64,
    ) -> Result<()> {
        self.namespace.check_range(block, blocks)?;
        let (shift, nsid) = (self.namespace.block_shift(), self.namespace.id());
        let length = blocks << shift;
        if !offset.is_multiple_of(4) {
            return Err(error!(Invalid, "buffer offset {offset} is not a multiple of 4"));
        }
        if offset.checked_add(length).is_none_or(|end| end > data.bytes()) {
            let size = data.bytes();
            return Err(error!(
                Invalid,
                "{length} bytes at {offset} do not fit a buffer of {size}"
            ));
        }
        let (most, list_bytes) = (self.max_bytes, self.list_bytes);
        self.run(length.div_ceil(most), |index, id, lists| {
            let (done, list) = (index * most, u64::from(id) * list_bytes);
            let bytes = most.min(length - done);
            let store = |at, entry: crate::dma::BusAddr| lists.memory.write(at, entry.as_bytes());
            let prps = prp::build(data, offset + done, bytes, &lists.mapping, list, store);
            Command::transfer(opcode, nsid, block + (done >> shift), (bytes >> shift) as u32, prps)
        })
    }

    /// Creates the queue, if it is new or a reset has removed it.
    fn revive(&mut self) -> Result<()> {
        if self.set.is_live() {
            return Ok(());
        }
        self.rings.clear();
        self.in_flight.fill(None);
        self.free_ids = (0..self.depth()).rev().map(|id| id as u16).collect();
        let (entries, addresses) = (self.rings.entries(), self.rings.addresses());
        self.set.create(entries, entries, |_| addresses)
    }

    /// Runs `count` commands, which `build` makes from their index, their id and the PRP lists.
    fn run(&mut self, count: u64, build: impl Fn(u64, u16, &Region) -> Command) -> Result<()> {
        self.revive()?;
        let controller = self.namespace.controller().clone();
        controller.transport().begin_io()?;
        let result = self.pump(count, build);
        let ended = controller.transport().end_io();
        if self.free_ids.len() < self.in_flight.len() {
            // The caller is about to have its memory back. The error to report is the first.
            let _ = controller.halt();
        }
        result.and(ended)
    }

    /// After a command fails it submits no more, and waits for the rest.
    fn pump(&mut self, count: u64, build: impl Fn(u64, u16, &Region) -> Command) -> Result<()> {
        let controller = self.namespace.controller().clone();
        let mut indices = 0..count;
        let mut result = Ok(());
        loop {
            while result.is_ok()
                && !self.free_ids.is_empty()
                && let Some(index) = indices.next()
                && let Some(id) = self.free_ids.pop()
            {
                let command = Command { id, ..build(index, id, &self.lists) };
                self.in_flight[usize::from(id)] = Some((command.opcode, command.block()));
                self.rings.push(&command);
            }
            self.rings.ring(&controller.registers);
            let Some(&(opcode, block)) = self.in_flight.iter().flatten().next() else {
                return result;
            };
            let first = self.rings.wait(&controller.registers, self.timeout);
            let mut next =
                Some(first.map_err(|e| e.context(self.namespace.describe(opcode, block)))?);
            while let Some(completion) = next {
                result = result.and(self.retire(completion)?);
                next = self.rings.pop();
            }
        }
    }

    /// Frees a completion's id. The outer error is the controller's, the inner the command's.
    fn retire(&mut self, Completion { id, status, .. }: Completion) -> Result<Result<()>> {
        let command = self.in_flight.get_mut(usize::from(id)).and_then(Option::take);
        let (opcode, block) = command.ok_or_else(|| {
            let name = self.namespace.controller().name();
            error!(Controller, "{name} completed command {id}, which was not in flight")
        })?;
        self.free_ids.push(id);
        if status.is_success() {
            return Ok(Ok(()));
        }
        let what = self.namespace.describe(opcode, block);
        Ok(Err(Error::new(ErrorKind::Command(status), format!("{what} failed: {status}"))))
    }
}
