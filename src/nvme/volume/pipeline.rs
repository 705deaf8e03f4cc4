//! Requests in flight on a CPU queue. Submitting and reaping allocate nothing.
//!
//! A request has the same CID on every member, so it has at most one command in flight on each. One
//! that returns to a member waits for its earlier commands.

use std::{cell::Cell, time::Duration};

use super::{MOST_MEMBERS, Volume};
use crate::{
    Error, ErrorKind, Result, error,
    nvme::{
        dma::{Mapping, prp},
        driver::{self, QueuePair},
        spec::{Command, Completion, FLUSH_TIMEOUTS, Status, io},
    },
};

/// What a CID is doing.
#[derive(Clone, Copy, Default)]
struct Request {
    lba: u64,
    blocks: u32,
    /// One bit for each member on which it has a command in flight.
    busy: u32,
    /// The request's blocks that have no command yet, and where in the buffer they go.
    remaining: u32,
    offset: u64,
    opcode: u8,
    /// While it is free, the CID that was freed before it.
    next_free: u16,
}

/// A [`CpuQueue`](super::CpuQueue) in use on one buffer. If it is dropped with commands in flight,
/// it waits for them where a drive is sound, and resets the controller where it is not.
pub struct Pipeline<'a> {
    volume: &'a Volume,
    pairs: &'a mut [QueuePair],
    data: &'a [Mapping],
    requests: Vec<Request>,
    /// The top of a stack, so that the CID used last, whose memory is in the cache, is used next. It
    /// is the depth when none is free.
    first_free: u16,
    in_flight: u32,
    /// What every request is checked against, copied here to be near.
    data_bytes: u64,
    blocks: u64,
    max_blocks: u32,
    block_shift: u32,
    writable: bool,
    /// The buffer's mapping, if each request is one command, with the same LBA on the only member.
    only_mapping: Option<&'a Mapping>,
    timeout: Duration,
    /// One bit for each member that has not answered as a drive should.
    unsound: u32,
    /// The member that was polled last, so that a busy one cannot hide the others.
    polled: usize,
    /// The commands that each member of a stripe has completed.
    pub member_commands: [u64; MOST_MEMBERS],
}

impl<'a> Pipeline<'a> {
    pub(super) fn begin(
        volume: &'a Volume,
        pairs: &'a mut [QueuePair],
        data: &'a [Mapping],
        max_bytes: u64,
        timeout: Duration,
    ) -> Result<Self> {
        // All before any is in use: creating a queue allocates, which a running `emu-gpu` may block.
        pairs.iter_mut().try_for_each(QueuePair::ensure_created)?;
        let depth = pairs.iter().map(QueuePair::depth).min().unwrap_or(0) as u16;
        volume.begin_io()?;
        Ok(Self {
            volume,
            pairs,
            data,
            requests: (1..=depth)
                .map(|next_free| Request { next_free, ..Request::default() })
                .collect(),
            first_free: 0,
            in_flight: 0,
            data_bytes: data.iter().map(Mapping::bytes).min().unwrap_or(0),
            blocks: volume.blocks(),
            max_blocks: (max_bytes >> volume.block_shift()) as u32,
            block_shift: volume.block_shift(),
            writable: volume.is_writable(),
            only_mapping: data
                .first()
                .filter(|_| volume.is_identity() && volume.boundary().is_none()),
            timeout,
            unsound: 0,
            polled: 0,
            member_commands: [0; MOST_MEMBERS],
        })
    }

    /// The CID that the next request will have, if there is room for one. CIDs are below the depth.
    #[inline]
    pub fn next_cid(&self) -> Option<u16> {
        Some(self.first_free).filter(|&cid| usize::from(cid) < self.requests.len())
    }

    /// How many requests have been submitted and have not ended.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight as usize
    }

    /// Queues one read or write, for which there must be room. The drive learns of it at `ring`.
    #[inline(always)]
    pub fn submit(&mut self, opcode: u8, lba: u64, blocks: u32, offset: u64) -> Result<()> {
        let bytes = u64::from(blocks) << self.block_shift;
        let fits = blocks.wrapping_sub(1) < self.max_blocks
            && self.blocks.checked_sub(blocks.into()).is_some_and(|last| lba <= last)
            && self.data_bytes.checked_sub(bytes).is_some_and(|last| offset <= last)
            && offset.is_multiple_of(4)
            && (opcode == io::READ || opcode == io::WRITE && self.writable);
        let Some(cid) = self.next_cid().filter(|_| fits) else {
            return Err(self.refusal(opcode, lba, blocks.into(), offset));
        };
        if let Some(prps) = self.only_mapping.and_then(|data| prp::one_page(data, offset, bytes)) {
            self.take(cid, opcode, lba, blocks).busy = 1;
            // SAFETY: the CID was free and the range fits `data`, which we borrow until `drop`.
            unsafe { self.pairs[0].push_page((cid, opcode, lba, blocks), prps) };
        } else {
            let request = self.take(cid, opcode, lba, blocks);
            (request.remaining, request.offset) = (blocks, offset);
            self.issue(cid);
        }
        Ok(())
    }

    /// Takes `cid` from the top of the stack.
    #[inline(always)]
    fn take(&mut self, cid: u16, opcode: u8, lba: u64, blocks: u32) -> &mut Request {
        let request = &mut self.requests[usize::from(cid)];
        (request.lba, request.blocks, request.opcode) = (lba, blocks, opcode);
        self.first_free = request.next_free;
        self.in_flight += 1;
        request
    }

    /// Makes a command of each of a request's remaining extents, up to one whose member is busy.
    #[inline(never)]
    fn issue(&mut self, cid: u16) {
        let (request, shift) = (&mut self.requests[usize::from(cid)], self.block_shift);
        let end = request.lba + u64::from(request.blocks);
        for extent in
            self.volume.extents((end - u64::from(request.remaining)) << shift..end << shift)
        {
            if request.busy & 1 << extent.member != 0 {
                break;
            }
            let (member, blocks) = (extent.member, (extent.bytes >> shift) as u32);
            let command = (cid, request.opcode, extent.offset >> shift, blocks);
            // SAFETY: the CID is free on this member, and `submit` has checked the range.
            unsafe {
                self.pairs[member].push_transfer(
                    command,
                    &self.data[member],
                    request.offset,
                    extent.bytes,
                )
            };
            request.busy |= 1 << member;
            request.remaining -= blocks;
            request.offset += extent.bytes;
        }
    }

    /// Rings the SQ doorbells once for all that has been submitted.
    #[inline(always)]
    pub fn ring(&mut self) -> Result<()> {
        match &mut *self.pairs {
            [one] => one.ring(),
            _ => self.ring_members(),
        }
    }

    #[inline(never)]
    fn ring_members(&mut self) -> Result<()> {
        self.pairs.iter_mut().try_for_each(QueuePair::ring)
    }

    /// The CID of a request that has ended, if one has. A command's failure is an error.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<u16>> {
        if self.only_mapping.is_none() {
            return self.poll_members();
        }
        self.pairs[0].pop().map_or(Ok(None), |completion| self.retire(0, completion))
    }

    #[inline(never)]
    fn poll_members(&mut self) -> Result<Option<u16>> {
        let mut idle = 0;
        while idle < self.pairs.len() {
            self.polled = (self.polled + 1) % self.pairs.len();
            idle += 1;
            let Some(completion) = self.pairs[self.polled].pop() else { continue };
            idle = 0;
            self.member_commands[self.polled] += 1;
            if let Some(cid) = self.retire(self.polled, completion)? {
                return Ok(Some(cid));
            }
            self.issue(completion.cid);
            self.ring()?;
        }
        Ok(None)
    }

    /// Waits for a request to end, and returns its CID. Some request must have been rung.
    #[inline]
    pub fn wait(&mut self) -> Result<u16> {
        self.wait_for(self.timeout)
    }

    fn wait_for(&mut self, timeout: Duration) -> Result<u16> {
        let (volume, unsound, is_slow) = (self.volume, self.unsound, Cell::new(false));
        let health = || {
            is_slow.set(true);
            first_failed(volume, unsound).map_or(Ok(()), |(_, error)| Err(error))
        };
        let poll =
            || self.poll().transpose().or_else(|| is_slow.take().then(|| self.lost_queue())?);
        driver::wait_for(poll, health, timeout)
            .unwrap_or_else(|error| Err(self.give_up(None, error)))
    }

    /// An error if a reset has removed a queue that has commands in flight.
    #[cold]
    fn lost_queue(&mut self) -> Option<Result<u16>> {
        let is_lost = |&at: &usize| self.busy() & 1 << at != 0 && !self.pairs[at].is_live();
        let member = (0..self.pairs.len()).find(is_lost)?;
        self.unsound |= 1 << member;
        let name = self.volume.members()[member].namespace.name();
        Some(Err(error!(
            Controller,
            "{name} was reset during a transfer, after a failure on other queues"
        )
        .with_help("the error of those queues names the cause; try again")))
    }

    /// Returns the CID if this completion ends its request.
    #[inline(always)]
    fn retire(
        &mut self,
        member: usize,
        Completion { cid, status, .. }: Completion,
    ) -> Result<Option<u16>> {
        let request = self.requests.get_mut(usize::from(cid));
        match request {
            // The usual case: a request's last command has succeeded.
            Some(request)
                if request.busy == 1 << member && request.remaining == 0 && status.is_success() =>
            {
                request.busy = 0;
                self.release(cid);
                Ok(Some(cid))
            }
            _ => self.retire_part(member, cid, status),
        }
    }

    #[inline(never)]
    fn retire_part(&mut self, member: usize, cid: u16, status: Status) -> Result<Option<u16>> {
        let request = self.requests.get_mut(usize::from(cid));
        let Some(request) = request.filter(|request| request.busy & 1 << member != 0) else {
            return Err(self.stray(member, cid));
        };
        request.busy &= !(1 << member);
        if status.is_success() {
            return Ok(None);
        }
        request.remaining = 0;
        if request.busy == 0 {
            self.release(cid);
        }
        Err(self.failure(member, cid, status))
    }

    /// Puts `cid` back on the stack.
    #[inline(always)]
    fn release(&mut self, cid: u16) {
        self.requests[usize::from(cid)].next_free = std::mem::replace(&mut self.first_free, cid);
        self.in_flight -= 1;
    }

    /// Names a request's command on one member, and gives its first LBA and its length there.
    fn describe(&self, member: usize, cid: usize) -> (String, u64, u64) {
        let (Request { lba, blocks, opcode, .. }, shift) = (self.requests[cid], self.block_shift);
        let mut extents = self.volume.extents(lba << shift..(lba + u64::from(blocks)) << shift);
        let extent = extents.find(|extent| extent.member == member);
        let (lba, blocks) = extent.map_or((lba, 0), |it| (it.offset >> shift, it.bytes >> shift));
        (io::describe(opcode, lba, self.volume.members()[member].namespace.name()), lba, blocks)
    }

    /// Gives up because of `error` on a member that has failed, or else on those that hold up the
    /// request `cid`, or any. They are reset when this is dropped.
    #[cold]
    pub fn give_up(&mut self, cid: Option<u16>, error: Error) -> Error {
        let suspects = match first_failed(self.volume, self.unsound) {
            Some((member, _)) => 1 << member,
            None => cid.map_or(self.busy(), |cid| self.requests[usize::from(cid)].busy),
        };
        self.unsound |= suspects;
        let member = (suspects.trailing_zeros() as usize).min(self.pairs.len() - 1);
        let any = || self.requests.iter().position(|request| request.busy & 1 << member != 0);
        let own = &self.volume.members()[member];
        let what = match cid.map(usize::from).or_else(any) {
            Some(cid) => self.describe(member, cid).0,
            None => own.namespace.name().into(),
        };
        match error.kind() {
            ErrorKind::Aborted => error,
            ErrorKind::Timeout => own.transport().explain(
                error.context(what).with_help("if the drive is only slow, raise the timeout"),
            ),
            _ => own.transport().explain(error.context(what)),
        }
    }

    /// The sound members that have commands in flight.
    fn busy(&self) -> u32 {
        self.requests.iter().fold(0, |busy, request| busy | request.busy) & !self.unsound
    }

    #[cold]
    fn stray(&mut self, member: usize, cid: u16) -> Error {
        self.unsound |= 1 << member;
        let name = self.volume.members()[member].namespace.name();
        error!(Controller, "{name} completed command {cid}, which was not in flight")
    }

    #[cold]
    fn failure(&self, member: usize, cid: u16, status: Status) -> Error {
        let (what, lba, blocks) = self.describe(member, cid.into());
        // A CQE does not say which of a command's blocks was at fault.
        let range = match blocks {
            0 | 1 => String::new(),
            _ => format!(", in blocks {lba} to {}", lba + blocks - 1),
        };
        let error =
            Error::new(ErrorKind::Command(status), format!("{what} failed: {status}{range}"));
        self.volume.members()[member].transport().explain(error)
    }

    /// An error if a transfer of any length is invalid.
    fn check(&self, opcode: u8, lba: u64, blocks: u64, offset: u64) -> Result<()> {
        self.volume.check_blocks(lba, blocks)?;
        let (length, size) = (blocks << self.block_shift, self.data_bytes);
        if opcode == io::WRITE && !self.writable {
            let what = io::describe(opcode, lba, self.volume.name());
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
    fn refusal(&self, opcode: u8, lba: u64, blocks: u64, offset: u64) -> Error {
        self.check(opcode, lba, blocks, offset).err().unwrap_or_else(|| {
            let (what, most) = (io::describe(opcode, lba, self.volume.name()), self.max_blocks);
            error!(
                Invalid,
                "{what}: a request needs a free CID and 1 to {most} blocks; it has {blocks}"
            )
        })
    }

    /// Runs a transfer of any length to its end, in as many commands as that takes.
    pub(super) fn transfer(
        &mut self,
        opcode: u8,
        lba: u64,
        blocks: u64,
        offset: u64,
    ) -> Result<()> {
        self.check(opcode, lba, blocks, offset)?;
        let (mut done, shift) = (0, self.block_shift);
        while done < blocks || self.in_flight > 0 {
            while done < blocks && self.next_cid().is_some() {
                let extent = self.volume.locate((lba + done) << shift).bytes >> shift;
                let count = (blocks - done).min(extent).min(self.max_blocks.into());
                self.submit(opcode, lba + done, count as u32, offset + (done << shift))?;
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
        let timeout = self.timeout.saturating_mul(FLUSH_TIMEOUTS);
        self.volume.members().iter().enumerate().try_for_each(|(index, member)| {
            // SAFETY: a flush names no memory.
            unsafe { self.run_alone(index, Command::flush(member.namespace.id()), timeout) }
        })
    }

    /// Waits for what is in flight, and then runs one command as it is, but for its CID.
    ///
    /// # Safety
    /// The drive will read or write whatever memory the command names.
    pub unsafe fn run_alone(
        &mut self,
        member: usize,
        command: Command,
        timeout: Duration,
    ) -> Result<()> {
        self.ring()?;
        while self.in_flight > 0 {
            self.wait()?;
        }
        let cid = self.first_free;
        self.take(cid, command.opcode, command.lba(), 0).busy = 1 << member;
        // SAFETY: the CID was free, and the caller vouches for the memory.
        unsafe { self.pairs[member].push(Command { cid, ..command }) };
        self.ring()?;
        self.wait_for(timeout).map(drop)
    }
}

/// The first member, of those not in the mask `ignored`, whose controller has failed or is gone.
fn first_failed(volume: &Volume, ignored: u32) -> Option<(usize, Error)> {
    let mut members =
        volume.controllers().enumerate().filter(|(index, _)| ignored & 1 << index == 0);
    members.find_map(|(index, controller)| Some((index, controller.check_health().err()?)))
}

impl Drop for Pipeline<'_> {
    /// The caller is about to have its memory back. It already has the error that brought us here.
    fn drop(&mut self) {
        self.requests.iter_mut().for_each(|request| request.remaining = 0);
        if self.ring().is_err() {
            self.unsound = u32::MAX;
        }
        while self.busy() != 0 {
            let _ = self.wait();
        }
        for (index, transport) in self.volume.transports().enumerate() {
            if transport.end_io().is_err() || self.unsound & 1 << index != 0 {
                self.pairs[index].abandon();
            }
        }
    }
}
