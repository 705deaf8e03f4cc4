//! The controller's side of a queue pair.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use super::QueueSpec;
use crate::nvme::{
    dma::HostMemory,
    spec::{Command, Completion},
};

/// A doorbell value outside its ring, or one that moves backwards over live entries.
#[derive(Debug)]
pub struct BadDoorbell;

/// Rings that the CPU can address.
pub struct Rings {
    spec: QueueSpec,
    doorbells: Arc<HostMemory>,
    sq_doorbell: u64,
    cq_doorbell: u64,
    sq_head: u32,
    /// Commands that a doorbell has announced and we have not fetched.
    announced: u32,
    cq_tail: u32,
    /// Completions that we can post without reading the doorbell again.
    room: u32,
    phase: bool,
}

fn distance(from: u32, to: u32, entries: u32) -> u32 {
    if to >= from { to - from } else { to + entries - from }
}

fn next(index: u32, entries: u32) -> u32 {
    if index + 1 == entries { 0 } else { index + 1 }
}

impl Rings {
    /// A new pair, whose doorbells start at zero.
    pub fn new(spec: QueueSpec, doorbells: Arc<HostMemory>, stride: u32) -> Self {
        let sq_doorbell = 2 * u64::from(spec.id) * u64::from(stride);
        let cq_doorbell = sq_doorbell + u64::from(stride);
        doorbells.word(sq_doorbell).store(0, Ordering::Relaxed);
        doorbells.word(cq_doorbell).store(0, Ordering::Relaxed);
        let (sq_head, announced, cq_tail, room, phase) = (0, 0, 0, 0, true);
        Self { spec, doorbells, sq_doorbell, cq_doorbell, sq_head, announced, cq_tail, room, phase }
    }

    pub fn id(&self) -> u16 {
        self.spec.id
    }

    /// How many commands can be fetched.
    pub fn waiting(&mut self) -> Result<u32, BadDoorbell> {
        // Acquires the entries, lists and data that were fenced before the doorbell.
        let tail = self.doorbells.word(self.sq_doorbell).load(Ordering::Acquire);
        if tail >= self.spec.sq_entries {
            return Err(BadDoorbell);
        }
        let announced = distance(self.sq_head, tail, self.spec.sq_entries);
        if announced < self.announced {
            return Err(BadDoorbell);
        }
        self.announced = announced;
        Ok(announced)
    }

    /// The next of the commands that `waiting` counted.
    pub fn fetch(&mut self) -> Command {
        let entry = (self.spec.sq as *const Command).wrapping_add(self.sq_head as usize);
        self.announced -= 1;
        self.sq_head = next(self.sq_head, self.spec.sq_entries);
        // SAFETY: the entry is inside the page-aligned ring that `spec` keeps allocated, the host
        // leaves it alone until it completes, and any bytes are a valid `Command`.
        unsafe { entry.read() }
    }

    /// Posts a completion, unless the ring is full.
    pub fn post(&mut self, completion: Completion) -> Result<bool, BadDoorbell> {
        let entries = self.spec.cq_entries;
        if self.room == 0 {
            // Acquires the host's reads of the entries that it gives back.
            let head = self.doorbells.word(self.cq_doorbell).load(Ordering::Acquire);
            if head >= entries {
                return Err(BadDoorbell);
            }
            self.room = entries - 1 - distance(head, self.cq_tail, entries);
            if self.room == 0 {
                return Ok(false);
            }
        }
        let address = self.spec.cq + u64::from(self.cq_tail) * Completion::BYTES;
        // SAFETY: the entry is inside the page-aligned ring that `spec` keeps allocated.
        let entry = unsafe { &*(address as *const [AtomicU32; 4]) };
        entry[0].store(completion.result, Ordering::Relaxed);
        entry[2].store(u32::from(self.spec.id) << 16 | self.sq_head, Ordering::Relaxed);
        // Releases the data and the rest of the entry with the phase.
        entry[3].store(completion.last_dword(self.phase), Ordering::Release);
        self.room -= 1;
        self.cq_tail = next(self.cq_tail, entries);
        self.phase ^= self.cq_tail == 0;
        Ok(true)
    }
}
