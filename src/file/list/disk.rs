//! The lists that one worker has waiting for the disk, and their system calls.

use std::{
    collections::{HashMap, VecDeque},
    slice,
    sync::Arc,
};

use super::ring::List;
use crate::{
    Error, Result,
    file::{
        Action, Disk, FileSet, FileSpace, Request, Run, Session, Tag,
        uncached::{Bounce, Fetch, WriteCall},
    },
    poll::Pollers,
};

/// The most calls that a worker has in flight, and about the most bytes in them.
pub const MOST_CALLS: usize = 256;
const MOST_BYTES: u64 = 4 << 20;

enum Call {
    Read(Fetch),
    Write(WriteCall),
}

/// A list, and the calls that it still needs.
pub struct SlowList {
    list: List,
    /// The calls that have not begun, each with its member.
    calls: VecDeque<(usize, Call)>,
    in_flight: usize,
    /// Whether the calls use the list's own memory, which they then keep from its warp.
    writes: bool,
    missed_bytes: u64,
    failure: Option<Error>,
}

impl SlowList {
    /// Plans the calls for the runs of `list` that each member has `missed`.
    pub fn new(space: &FileSpace, list: List, missed: &[Vec<Run>], writes: bool) -> Self {
        let (mut calls, mut failure) = (VecDeque::new(), None);
        for (member, (files, runs)) in space.members.iter().zip(missed).enumerate() {
            // SAFETY: the runs are in the list's data, which is ours.
            let planned: Result<Vec<_>> = unsafe {
                if writes {
                    WriteCall::plan(files, runs).map(|it| it.into_iter().map(Call::Write).collect())
                } else {
                    Ok(Fetch::plan(files, runs).into_iter().map(Call::Read).collect())
                }
            };
            match planned {
                Ok(planned) => calls.extend(planned.into_iter().map(|call| (member, call))),
                Err(error) => failure = Some(error),
            }
        }
        let missed_bytes = missed.iter().flatten().map(|run| run.bytes).sum();
        list.wait_for_disk();
        Self { list, calls, in_flight: 0, writes, missed_bytes, failure }
    }

    fn is_given_up(&self) -> bool {
        self.failure.is_some() || self.list.is_abandoned()
    }

    fn has_ended(&self) -> bool {
        if self.is_given_up() {
            return !self.writes || self.in_flight == 0;
        }
        self.calls.is_empty() && self.in_flight == 0
    }
}

/// A call in flight.
struct Started {
    /// The number of its list, which may have ended without it.
    list: u64,
    member: usize,
    call: Call,
    bounce: Option<Bounce>,
    bytes: u64,
}

pub struct DiskQueue {
    space: Arc<FileSpace>,
    /// One for each member, from the first list on.
    sessions: Vec<Session>,
    lists: HashMap<u64, SlowList>,
    last_list: u64,
    /// The lists that have calls to begin. They take turns, so that a small batch never waits for a large one.
    turns: VecDeque<u64>,
    started: HashMap<Tag, Started>,
    free_tags: Vec<Tag>,
    bytes_in_flight: u64,
}

impl DiskQueue {
    /// A queue that has up to `depth` calls in flight.
    pub fn new(space: Arc<FileSpace>, depth: usize) -> Self {
        Self {
            space,
            sessions: Vec::new(),
            lists: HashMap::new(),
            last_list: 0,
            turns: VecDeque::new(),
            started: HashMap::new(),
            free_tags: (0..depth as u16).map(|cid| Tag { queue: 0, cid }).collect(),
            bytes_in_flight: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.lists.is_empty() && self.started.is_empty()
    }

    /// Whether another call could begin now.
    fn has_room(&self) -> bool {
        !self.free_tags.is_empty() && self.bytes_in_flight < MOST_BYTES
    }

    pub fn add(&mut self, list: SlowList) {
        if self.sessions.is_empty() {
            let session =
                |files: &Arc<FileSet>| Session::new(files.clone(), || Pollers::get().wake());
            self.sessions = self.space.members.iter().map(session).collect();
        }
        self.last_list += 1;
        self.lists.insert(self.last_list, list);
        self.turns.push_back(self.last_list);
    }

    /// Begins and collects calls, and ends the lists that need no more. Returns whether it did any of that.
    pub fn poll(&mut self) -> bool {
        let mut was_busy = false;
        while self.has_room()
            && let Some(number) = self.turns.pop_front()
        {
            self.start_next_call(number);
            was_busy = true;
        }
        let mut ended = Vec::new();
        for session in &mut self.sessions {
            session.collect(|tag, _, result| ended.push((tag, result)));
        }
        was_busy |= !ended.is_empty();
        for (tag, result) in ended {
            self.end_call(tag, result);
        }
        for (_, slow) in self.lists.extract_if(|_, slow| slow.has_ended()) {
            slow.list.end(slow.failure.map_or(Ok(slow.missed_bytes), Err));
        }
        was_busy
    }

    fn start_next_call(&mut self, number: u64) {
        let Some(slow) = self.lists.get_mut(&number).filter(|slow| !slow.is_given_up()) else {
            return;
        };
        let Some((member, call)) = slow.calls.pop_front() else { return };
        if !slow.calls.is_empty() {
            self.turns.push_back(number);
        }
        slow.in_flight += 1;
        let tag = self.free_tags.pop().expect("there is room");
        let (session, mut bounce) = (&mut self.sessions[member], None);
        let (bytes, result) = match &call {
            Call::Read(fetch) => {
                let Bounce { segment, owner } =
                    bounce.insert(fetch.bounce(&self.space.members[member]));
                let (offset, length) = (fetch.addresses.start, fetch.length());
                let segments = slice::from_ref(segment);
                let request =
                    Request { tag, action: Action::Read, offset, length, segments, owner };
                // SAFETY: the segment is the owner's memory, which nothing borrows.
                (length, unsafe { session.start_in(&request, Some(fetch.file)) })
            }
            Call::Write(WriteCall { file, addresses, segments }) => {
                let (offset, length) = (addresses.start, addresses.end - addresses.start);
                let (action, owner) = (Action::Write { durable: false }, &slow.list.ring.memory);
                let request = Request { tag, action, offset, length, segments, owner };
                // SAFETY: the segments are in the ring's memory, which lends no slices.
                (length, unsafe { session.start_in(&request, Some(*file)) })
            }
        };
        self.bytes_in_flight += bytes;
        self.started.insert(tag, Started { list: number, member, call, bounce, bytes });
        if let Some(result) = result {
            self.end_call(tag, result);
        }
    }

    fn end_call(&mut self, tag: Tag, result: Result<()>) {
        let started = self.started.remove(&tag).expect("the call has begun");
        self.free_tags.push(tag);
        self.bytes_in_flight -= started.bytes;
        let Some(slow) = self.lists.get_mut(&started.list) else { return };
        slow.in_flight -= 1;
        slow.list.note_ended_call();
        let files = &self.space.members[started.member];
        let failure = match (result, &started.call, &started.bounce) {
            (Ok(()), Call::Read(fetch), Some(bounce)) => {
                // SAFETY: the read has succeeded, and its runs are in the data of a list that is still ours.
                return unsafe { fetch.deliver(bounce) };
            }
            (Ok(()), ..) => return,
            (Err(error), Call::Read(fetch), _) => fetch.explain(files, error),
            (Err(error), Call::Write(call), _) => {
                files.cannot("write to", call.file, call.addresses.start, error)
            }
        };
        slow.failure.get_or_insert(failure);
    }

    /// What the last poll saw of the disks.
    pub fn disk(&self) -> Disk {
        let both = |one: Disk, other: Disk| Disk {
            latency: one.latency.into_iter().chain(other.latency).min(),
            blocked: one.blocked + other.blocked,
        };
        self.sessions.iter().map(Session::disk).fold(Disk::default(), both)
    }
}
