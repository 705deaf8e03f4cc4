//! Requests in flight on a stripe, each cut into commands for its members. On one drive a request is
//! a command, and every call goes straight to that drive's [`Pipeline`].

use std::{collections::VecDeque, sync::atomic::AtomicBool, time::Duration};

use super::{Namespace, Pipeline, QueuePair, ring};
use crate::{Error, Result, error};

struct Member<'a> {
    pipeline: Pipeline<'a>,
    /// The request that each of its command ids serves.
    owners: Vec<Option<u16>>,
    completed: u64,
}

/// The part of a request that has no commands yet.
struct Rest {
    id: u16,
    opcode: u8,
    block: u64,
    blocks: u64,
    offset: u64,
}

/// A [`StripeQueue`](super::StripeQueue) in use on one buffer. Its calls are those of [`Pipeline`].
pub struct StripePipeline<'a> {
    namespace: &'a Namespace,
    members: Vec<Member<'a>>,
    /// A stack of request ids.
    free: Vec<u16>,
    /// Each request's commands in flight, and one more while it is in the backlog.
    pending: Vec<u32>,
    /// Requests that wait for a member's queue to have room.
    backlog: VecDeque<Rest>,
    /// The member that is polled first, so that a busy one cannot hide the others.
    turn: usize,
    timeout: Duration,
    abort: Option<&'a AtomicBool>,
}

impl<'a> StripePipeline<'a> {
    /// `members` has each one's depth and pipeline.
    pub(super) fn new(
        namespace: &'a Namespace,
        members: Vec<(u32, Pipeline<'a>)>,
        depth: u32,
        timeout: Duration,
    ) -> Self {
        // One drive keeps its own books.
        let kept = |depth: u32| if namespace.striping().is_some() { depth as usize } else { 0 };
        let member =
            |(depth, pipeline)| Member { pipeline, owners: vec![None; kept(depth)], completed: 0 };
        Self {
            namespace,
            members: members.into_iter().map(member).collect(),
            free: (0..kept(depth) as u16).rev().collect(),
            pending: vec![0; kept(depth)],
            backlog: VecDeque::new(),
            turn: 0,
            timeout,
            abort: None,
        }
    }

    /// Ends a long wait once `flag` is set.
    pub fn abort_on(&mut self, flag: &'a AtomicBool) {
        self.abort = Some(flag);
        self.members.iter_mut().for_each(|member| member.pipeline.abort_on(flag));
    }

    /// The id that the next request will have, if there is room for one.
    #[inline]
    pub fn next_id(&self) -> Option<u16> {
        match &self.members[..] {
            [one] => one.pipeline.next_id(),
            _ => self.free.last().copied(),
        }
    }

    /// How many requests have been submitted and have not ended.
    #[inline]
    pub fn in_flight(&self) -> usize {
        match &self.members[..] {
            [one] => one.pipeline.in_flight(),
            _ => self.pending.len() - self.free.len(),
        }
    }

    /// The commands that each member of a stripe has completed since this was last called.
    pub fn take_member_commands(&mut self) -> Vec<u64> {
        self.members.iter_mut().map(|member| std::mem::take(&mut member.completed)).collect()
    }

    /// Queues one read or write, for which there must be room.
    #[inline]
    pub fn submit(&mut self, opcode: u8, block: u64, blocks: u32, offset: u64) -> Result<()> {
        match &mut self.members[..] {
            [one] => one.pipeline.submit(opcode, block, blocks, offset),
            _ => self.spread(opcode, block, blocks.into(), offset),
        }
    }

    fn spread(&mut self, opcode: u8, block: u64, blocks: u64, offset: u64) -> Result<()> {
        self.namespace.check_range(block, blocks)?;
        let Some(id) = self.free.pop_if(|_| blocks > 0) else {
            let what = self.namespace.describe(opcode, block);
            return Err(error!(Invalid, "{what}: a request needs a free id and some blocks"));
        };
        self.pending[usize::from(id)] = 1;
        self.backlog.push_back(Rest { id, opcode, block, blocks, offset });
        self.top_up()
    }

    /// Makes commands of the backlog, in order, as far as there is room.
    fn top_up(&mut self) -> Result<()> {
        let Some(striping) = self.namespace.striping() else { return Ok(()) };
        let (shift, most) = (self.namespace.block_shift(), QueuePair::max_transfer(self.namespace));
        while let Some(rest) = self.backlog.front_mut() {
            let (index, place, room) = striping.locate(rest.block << shift);
            let member = &mut self.members[index];
            let Some(command) = member.pipeline.next_id() else { break };
            let blocks = rest.blocks.min(room.min(most) >> shift);
            member.pipeline.submit(rest.opcode, place >> shift, blocks as u32, rest.offset)?;
            member.owners[usize::from(command)] = Some(rest.id);
            if blocks == rest.blocks {
                self.backlog.pop_front();
            } else {
                self.pending[usize::from(rest.id)] += 1;
                (rest.block, rest.blocks) = (rest.block + blocks, rest.blocks - blocks);
                rest.offset += blocks << shift;
            }
        }
        Ok(())
    }

    /// Rings for all that has been submitted.
    #[inline]
    pub fn ring(&mut self) -> Result<()> {
        self.members.iter_mut().try_for_each(|member| member.pipeline.ring())
    }

    /// Takes one completion if there is one, with the id of the request that it ends, if it does.
    fn reap(&mut self) -> Result<Option<Option<u16>>> {
        for _ in 0..self.members.len() {
            self.turn = (self.turn + 1) % self.members.len();
            let member = &mut self.members[self.turn];
            let Some(command) = member.pipeline.poll()? else { continue };
            member.completed += 1;
            let id = member.owners[usize::from(command)].take().expect("it was in flight");
            if !self.backlog.is_empty() {
                self.top_up().and_then(|()| self.ring())?;
            }
            self.pending[usize::from(id)] -= 1;
            let ended = Some(id).filter(|&id| self.pending[usize::from(id)] == 0);
            self.free.extend(ended);
            return Ok(Some(ended));
        }
        Ok(None)
    }

    /// The id of a request that has ended, if one has. A command's failure is an error.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<u16>> {
        if let [one] = &mut self.members[..] {
            return one.pipeline.poll();
        }
        while let Some(ended) = self.reap()? {
            if ended.is_some() {
                return Ok(ended);
            }
        }
        Ok(None)
    }

    /// The same, but it waits for one. Some request must have been rung.
    #[inline]
    pub fn wait(&mut self) -> Result<u16> {
        if let [one] = &mut self.members[..] {
            return one.pipeline.wait();
        }
        let (namespace, timeout, abort) = (self.namespace, self.timeout, self.abort);
        loop {
            let health = || namespace.controllers().try_for_each(|one| one.check_health());
            match ring::wait_for(|| self.reap().transpose(), health, timeout, abort) {
                Ok(ended) => {
                    if let Some(id) = ended? {
                        return Ok(id);
                    }
                }
                Err(error) => return Err(self.blame(None, error)),
            }
        }
    }

    /// Declares a drive unsound, because of `error` with the request under `id`.
    #[cold]
    pub fn give_up(&mut self, id: u16, error: Error) -> Error {
        match &mut self.members[..] {
            [one] => one.pipeline.give_up(id, error),
            _ => self.blame(Some(id), error),
        }
    }

    /// Lays `error` on a member that has failed, or else on those that hold up `request` or any.
    fn blame(&mut self, request: Option<u16>, error: Error) -> Error {
        let sick = self.namespace.controllers().position(|one| one.check_health().is_err());
        let mut first = None;
        for (index, member) in self.members.iter_mut().enumerate() {
            let holds =
                |owner: &Option<u16>| owner.is_some() && (request.is_none() || *owner == request);
            let command = member.owners.iter().position(holds);
            if let Some(command) = command.filter(|_| sick.is_none_or(|sick| sick == index)) {
                first = first.or(Some(member.pipeline.give_up(command as u16, error.clone())));
            }
        }
        let name = sick.map_or(self.namespace.name(), |sick| self.namespace.members()[sick].name());
        first.unwrap_or_else(|| error.context(name))
    }

    /// Runs a transfer of any length to its end.
    pub(super) fn transfer(
        &mut self,
        opcode: u8,
        block: u64,
        blocks: u64,
        offset: u64,
    ) -> Result<()> {
        if let [one] = &mut self.members[..] {
            return one.pipeline.transfer(opcode, block, blocks, offset);
        }
        self.spread(opcode, block, blocks, offset)?;
        self.ring()?;
        self.wait().map(drop)
    }

    /// Waits for what is in flight, and then moves all writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.ring()?;
        while self.in_flight() > 0 {
            self.wait()?;
        }
        self.members.iter_mut().map(|member| member.pipeline.flush()).fold(Ok(()), Result::and)
    }
}
