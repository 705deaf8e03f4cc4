//! An I/O queue pair that a CPU thread drives. Whoever uses it keeps track of the CIDs.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Namespace, QueueSet, RingShape, ring::Rings};
use crate::{
    Result,
    nvme::{
        dma::{BusAddr, Contiguity, DmaMemory, Length, Mapping, Memory, prp},
        spec::{Command, Completion, PAGE, Prps},
    },
};

/// A page of CQEs. The room beyond the depth saves that many doorbells.
const LEAST_CQ_ENTRIES: u32 = 256;

/// A queue pair on one namespace, with a PRP list for each CID.
pub struct QueuePair {
    set: QueueSet,
    rings: Rings,
    lists: DmaMemory,
    list_bytes: u64,
    nsid: u32,
}

impl QueuePair {
    /// Creates it with this queue id or any, for `depth` commands of up to `max_bytes`. It gets
    /// fewer if the controller or the memory allows no more. `place_sq` may allocate its SQ in
    /// another device's memory.
    pub fn new(
        namespace: &Namespace,
        id: Option<u16>,
        depth: u32,
        max_bytes: u64,
        place_sq: impl FnOnce(Length) -> Result<Option<DmaMemory<dyn Memory>>>,
    ) -> Result<Self> {
        let controller = namespace.controller();
        let set = match id {
            Some(id) => QueueSet::reserve_id(controller, id),
            None => QueueSet::reserve(controller, 1),
        }?;
        let most = controller.capabilities().max_entries;
        let sq_entries = depth.saturating_add(1).clamp(2, most);
        let cq_entries = (2 * sq_entries).max(LEAST_CQ_ENTRIES).min(most);
        let peer_sq = place_sq(Length(RingShape::submission(sq_entries).stride))?;
        let rings =
            Rings::allocate(&controller.registers, set.first(), sq_entries, cq_entries, peer_sq)?;
        let list_bytes = prp::list_bytes(max_bytes);
        let lists = Length::product("the PRP lists", &[rings.depth().into(), list_bytes])?;
        let lists = controller.transport().allocate(lists.padded(PAGE)?, Contiguity::Any)?;
        let mut queue = Self { set, rings, lists, list_bytes, nsid: namespace.id() };
        queue.ensure_created().map(|()| queue)
    }

    /// How many commands can be in flight.
    pub fn depth(&self) -> u32 {
        self.rings.depth()
    }

    /// Whether the queue exists on the controller.
    pub fn is_live(&self) -> bool {
        self.set.is_live()
    }

    /// Ends its DMA, though its commands may never complete.
    pub fn abandon(&mut self) {
        self.set.abandon();
    }

    /// Creates the queue on the controller, if it is new or a reset has removed it.
    pub fn ensure_created(&mut self) -> Result<()> {
        if self.set.is_live() {
            return Ok(());
        }
        // The drive must be done with the rings before they are cleared.
        self.set.delete();
        self.rings.clear();
        let ((sq_entries, cq_entries), addresses) = (self.rings.entries(), self.rings.addresses());
        // SAFETY: these are our rings, and `drop` deletes the queue before they are freed.
        unsafe { self.set.create(sq_entries, cq_entries, |_| addresses) }
    }

    /// Writes an SQE. The drive learns of it at `ring`.
    ///
    /// # Safety
    /// Its CID must be below the depth and not in flight. The memory that it names must stay the
    /// drive's to use until its CQE has been popped, or the controller has been halted.
    #[inline(always)]
    pub unsafe fn push(&mut self, command: Command) {
        self.rings.push(command);
    }

    /// The same for a read or write of `blocks` from `lba`, which are `bytes` at `offset` in `data`.
    ///
    /// # Safety
    /// As for [`QueuePair::push`], and the command must move just those bytes.
    pub unsafe fn push_transfer(
        &mut self,
        (cid, opcode, lba, blocks): (u16, u8, u64, u32),
        data: &Mapping,
        offset: u64,
        bytes: u64,
    ) {
        let DmaMemory { mappings, memory } = &self.lists;
        let store = |at, entry: BusAddr| memory.as_ref().write(at, entry.as_bytes());
        let prps =
            prp::build(data, offset, bytes, &mappings[0], u64::from(cid) * self.list_bytes, store);
        self.rings.push(Command { cid, ..Command::transfer(opcode, self.nsid, lba, blocks, prps) });
    }

    /// The same for a transfer within one page, whose PRPs need no list.
    ///
    /// # Safety
    /// As for [`QueuePair::push_transfer`].
    #[inline(always)]
    pub unsafe fn push_page(
        &mut self,
        (cid, opcode, lba, blocks): (u16, u8, u64, u32),
        prps: Prps,
    ) {
        self.rings.push(Command { cid, ..Command::transfer(opcode, self.nsid, lba, blocks, prps) });
    }

    /// Runs any command on an idle queue, but for its CID, and returns its completion whatever the
    /// status.
    ///
    /// # Safety
    /// The drive will use whatever memory the command names, until this returns.
    pub unsafe fn exchange(&mut self, command: Command, timeout: Duration) -> Result<Completion> {
        self.ensure_created()?;
        let controller = self.set.controller().clone();
        controller.transport().begin_io()?;
        let completion =
            self.rings.exchange(&controller.registers, Command { cid: 0, ..command }, timeout);
        let ended = controller.transport().end_io();
        let completion = completion.and_then(|completion| ended.map(|()| completion));
        // The error to report is the first.
        completion.inspect_err(|_| self.abandon())
    }

    /// Rings the SQ doorbell once for all that has been pushed.
    #[inline(always)]
    pub fn ring(&mut self) -> Result<()> {
        self.rings.ring()
    }

    /// Takes the next CQE, if there is one.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        self.rings.pop()
    }
}

impl Drop for QueuePair {
    /// The drive must be done with the rings before they are freed.
    fn drop(&mut self) {
        self.set.delete();
    }
}
