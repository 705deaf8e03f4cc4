//! Commands in flight on a CPU queue pair. Submitting and reaping allocate nothing.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use zerocopy::IntoBytes;

use super::{QueuePair, queue::Slot};
use crate::{
    Error, ErrorKind, Result,
    dma::{BusAddr, Mapping, prp},
    error,
    spec::{Command, Completion, Status, io},
    transport::Transport,
};

/// A flush may have a whole cache to move, so it gets this many timeouts.
const FLUSH_TIMEOUTS: u32 = 30;

/// A queue pair in use on one buffer. If it is dropped with commands in flight, it waits for them
/// where the drive is sound, and resets the controller where it is not.
pub struct Pipeline<'a> {
    queue: &'a mut QueuePair,
    transport: Arc<dyn Transport>,
    data: &'a Mapping,
    /// What every command is checked against, copied here to be near.
    data_bytes: u64,
    blocks: u64,
    block_shift: u32,
    nsid: u32,
    writable: bool,
    /// Whether the drive has answered as a drive should, so far.
    sound: bool,
    abort: Option<&'a AtomicBool>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn begin(queue: &'a mut QueuePair, data: &'a Mapping) -> Result<Self> {
        let namespace = &queue.namespace;
        let transport = namespace.controller().transport().clone();
        transport.begin_io()?;
        Ok(Self {
            transport,
            data,
            data_bytes: data.bytes(),
            blocks: namespace.blocks(),
            block_shift: namespace.block_shift(),
            nsid: namespace.id(),
            writable: namespace.is_writable(),
            sound: true,
            abort: None,
            queue,
        })
    }

    /// Ends a long wait once `flag` is set.
    pub fn abort_on(&mut self, flag: &'a AtomicBool) {
        self.abort = Some(flag);
    }

    /// The id that the next command will have, if there is room for one. Ids are below the depth.
    #[inline]
    pub fn next_id(&self) -> Option<u16> {
        Some(self.queue.first_free).filter(|&id| usize::from(id) < self.queue.slots.len())
    }

    /// How many commands have been submitted and not reaped.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.queue.in_flight as usize
    }

    /// Queues one read or write, for which there must be room. The drive learns of it at `ring`.
    #[inline(always)]
    pub fn submit(&mut self, opcode: u8, block: u64, blocks: u32, offset: u64) -> Result<()> {
        let length = u64::from(blocks) << self.block_shift;
        let fits = blocks.wrapping_sub(1) < self.queue.max_blocks
            && self.blocks.checked_sub(blocks.into()).is_some_and(|last| block <= last)
            && self.data_bytes.checked_sub(length).is_some_and(|last| offset <= last)
            && offset.is_multiple_of(4)
            && (opcode == io::READ || opcode == io::WRITE && self.writable);
        if !fits || self.next_id().is_none() {
            return Err(self.refusal(opcode, block, blocks.into(), offset));
        }
        match prp::one_page(self.data, offset, length) {
            Some(prps) => {
                self.push(Command::transfer(opcode, self.nsid, block, blocks, prps), block, blocks)
            }
            None => self.push_long(opcode, block, blocks, offset),
        }
        Ok(())
    }

    /// Out of line, since it would cost the one-page command its registers.
    #[inline(never)]
    fn push_long(&mut self, opcode: u8, block: u64, blocks: u32, offset: u64) {
        let QueuePair { lists, first_free, list_bytes, .. } = &*self.queue;
        let (length, list) =
            (u64::from(blocks) << self.block_shift, u64::from(*first_free) * list_bytes);
        let store = |at, entry: BusAddr| lists.memory.write(at, entry.as_bytes());
        let prps = prp::build(self.data, offset, length, &lists.mapping, list, store);
        self.push(Command::transfer(opcode, self.nsid, block, blocks, prps), block, blocks);
    }

    /// Gives the command the next id. There must be one.
    #[inline(always)]
    fn push(&mut self, command: Command, block: u64, blocks: u32) {
        let command = Command { id: self.queue.first_free, ..command };
        let slot = &mut self.queue.slots[usize::from(command.id)];
        (slot.block, slot.blocks) = (block, blocks);
        (slot.opcode, slot.in_flight) = (command.opcode, true);
        self.queue.first_free = slot.next_free;
        self.queue.in_flight += 1;
        self.queue.rings.push(command);
    }

    /// Rings once for all that has been submitted.
    #[inline(always)]
    pub fn ring(&mut self) -> Result<()> {
        self.queue.rings.ring()
    }

    /// The id of a command that has completed, if one has. A command's failure is an error.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<u16>> {
        self.queue.rings.pop().map(|completion| self.retire(completion)).transpose()
    }

    /// The same, but it waits for one. Some command must have been rung.
    #[inline]
    pub fn wait(&mut self) -> Result<u16> {
        self.wait_for(self.queue.timeout)
    }

    fn wait_for(&mut self, timeout: Duration) -> Result<u16> {
        let QueuePair { rings, namespace, slots, .. } = &mut *self.queue;
        match rings.wait(&namespace.controller().registers, timeout, self.abort) {
            Ok(completion) => self.retire(completion),
            Err(error) => {
                let waiting = slots.iter().position(|slot| slot.in_flight).unwrap_or(0);
                Err(self.give_up(waiting as u16, error))
            }
        }
    }

    /// Declares the drive unsound, because of `error` with the command under `id`.
    #[cold]
    pub fn give_up(&mut self, id: u16, error: Error) -> Error {
        self.sound = false;
        let Slot { opcode, block, .. } = self.queue.slots[usize::from(id)];
        let what = self.queue.namespace.describe(opcode, block);
        match error.kind() {
            ErrorKind::Aborted => error,
            ErrorKind::Timeout => self.transport.explain(
                error.context(what).with_help("if the drive is only slow, raise the timeout"),
            ),
            _ => self.transport.explain(error.context(what)),
        }
    }

    #[inline(always)]
    fn retire(&mut self, completion: Completion) -> Result<u16> {
        let Some(slot) =
            self.queue.slots.get_mut(usize::from(completion.id)).filter(|slot| slot.in_flight)
        else {
            return Err(self.stray(completion.id));
        };
        slot.in_flight = false;
        slot.next_free = std::mem::replace(&mut self.queue.first_free, completion.id);
        self.queue.in_flight -= 1;
        if completion.status.is_success() {
            Ok(completion.id)
        } else {
            Err(self.failure(completion.id, completion.status))
        }
    }

    #[cold]
    fn stray(&mut self, id: u16) -> Error {
        self.sound = false;
        let name = self.queue.namespace.controller().name();
        error!(Controller, "{name} completed command {id}, which was not in flight")
    }

    #[cold]
    fn failure(&self, id: u16, status: Status) -> Error {
        let Slot { opcode, block, blocks, .. } = self.queue.slots[usize::from(id)];
        let what = self.queue.namespace.describe(opcode, block);
        // A completion does not say which of a command's blocks was at fault.
        let reach = match blocks {
            0 | 1 => String::new(),
            _ => format!(", in blocks {block} to {}", block + u64::from(blocks - 1)),
        };
        let message = format!("{what} failed: {status}{reach}");
        self.transport.explain(Error::new(ErrorKind::Command(status), message))
    }

    /// What is wrong with a transfer of any length.
    fn check(&self, opcode: u8, block: u64, blocks: u64, offset: u64) -> Result<()> {
        let namespace = &self.queue.namespace;
        namespace.check_range(block, blocks)?;
        let (length, size) = (blocks << self.block_shift, self.data_bytes);
        if opcode == io::WRITE && !self.writable {
            let what = namespace.describe(opcode, block);
            Err(error!(Invalid, "{what}: the drive was opened for reading only"))
        } else if !offset.is_multiple_of(4) {
            Err(error!(Invalid, "buffer offset {offset} is not a multiple of 4"))
        } else if offset.checked_add(length).is_none_or(|end| end > size) {
            Err(error!(Invalid, "{length} bytes at {offset} do not fit a buffer of {size}"))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn refusal(&self, opcode: u8, block: u64, blocks: u64, offset: u64) -> Error {
        self.check(opcode, block, blocks, offset).err().unwrap_or_else(|| {
            let (what, most) =
                (self.queue.namespace.describe(opcode, block), self.queue.max_blocks);
            error!(
                Invalid,
                "{what}: a command needs a free id and 1 to {most} blocks; it has {blocks}"
            )
        })
    }

    /// Runs a transfer of any length to its end, in as many commands as that takes.
    pub(super) fn transfer(
        &mut self,
        opcode: u8,
        block: u64,
        blocks: u64,
        offset: u64,
    ) -> Result<()> {
        self.check(opcode, block, blocks, offset)?;
        let mut done = 0;
        while done < blocks || self.in_flight() > 0 {
            while done < blocks && self.next_id().is_some() {
                let count = (blocks - done).min(self.queue.max_blocks.into());
                self.submit(
                    opcode,
                    block + done,
                    count as u32,
                    offset + (done << self.block_shift),
                )?;
                done += count;
            }
            self.ring()?;
            self.wait()?;
            while self.poll()?.is_some() {}
        }
        Ok(())
    }

    /// Waits for what is in flight, and then moves all writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.run_alone(Command::flush(self.nsid), self.queue.timeout.saturating_mul(FLUSH_TIMEOUTS))
    }

    pub(super) fn run_alone(&mut self, command: Command, timeout: Duration) -> Result<()> {
        self.ring()?;
        while self.in_flight() > 0 {
            self.wait()?;
        }
        self.push(command, command.block(), 0);
        self.ring()?;
        self.wait_for(timeout).map(drop)
    }
}

impl Drop for Pipeline<'_> {
    /// The caller is about to have its memory back. It already has the error that brought us here.
    fn drop(&mut self) {
        self.sound &= self.ring().is_ok();
        while self.sound && self.in_flight() > 0 {
            let _ = self.wait();
        }
        if self.transport.end_io().is_err() || !self.sound {
            let _ = self.queue.namespace.controller().halt();
        }
    }
}
