//! A read, a write or a flush, as a [`Session`](super::Session) takes it.

use std::{ops::Range, sync::Arc, time::Duration};

use super::Run;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Reads bytes.
    Read,
    /// Writes bytes.
    Write {
        /// Whether the bytes must be on stable storage before the request ends: NVMe's FUA.
        durable: bool,
    },
    /// Moves completed writes to stable storage.
    Flush,
}

/// Which request a result belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag {
    /// The queue that the request came from.
    pub queue: u16,
    /// The request's id on that queue.
    pub cid: u16,
}

/// A piece of a request's memory, laid out as an `iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The first byte.
    pub start: *mut u8,
    /// The number of bytes.
    pub length: usize,
}

// SAFETY: a segment is only an address. Whoever follows it holds the owner of its memory.
unsafe impl Send for Segment {}

impl Segment {
    /// The memory of `run`.
    pub fn of(run: &Run) -> Self {
        Self { start: run.address as *mut u8, length: run.bytes as usize }
    }

    /// A run for each of `segments`, of which the first starts at `offset`.
    pub fn runs_from(mut offset: u64, segments: impl Iterator<Item = Self>) -> Vec<Run> {
        let run = |segment: Self| {
            let run = Run { offset, bytes: segment.length as u64, address: segment.start as u64 };
            offset += run.bytes;
            run
        };
        segments.map(run).collect()
    }
}

/// These `bytes` of `segments`.
pub fn part_of(segments: &[Segment], bytes: Range<u64>) -> impl Iterator<Item = Segment> {
    let (mut skip, mut left) = (bytes.start as usize, (bytes.end - bytes.start) as usize);
    segments.iter().filter_map(move |segment| {
        let before = skip.min(segment.length);
        let length = left.min(segment.length - before);
        (skip, left) = (skip - before, left - length);
        (length > 0).then(|| Segment { start: segment.start.wrapping_add(before), length })
    })
}

/// One read, write or flush.
pub struct Request<'a, Owner> {
    /// Names the request in its result.
    pub tag: Tag,
    /// What the request does.
    pub action: Action,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes.
    pub length: u64,
    /// The memory, of that length.
    pub segments: &'a [Segment],
    /// Keeps the segments allocated. A request that finishes later holds a clone.
    pub owner: &'a Arc<Owner>,
}

/// The signs that a disk, and not the CPU, is the limit.
#[derive(Clone, Copy, Default)]
pub struct Disk {
    /// While the disk has a backlog of our requests, how long a recent one took.
    pub latency: Option<Duration>,
    /// The time of a submission that had to wait for room in the disk's queue.
    pub blocked: Duration,
}
