//! `emu`'s blocks: the test pattern, computed when read, and the writes that have changed it.

use std::{
    collections::HashMap,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::RwLock;

use super::{
    Store,
    store::{Operation, Session},
    walk,
};
use crate::{
    file::Action,
    nvme::spec::Status,
    pattern::{self, Origin},
    system,
};

const SHARDS: usize = 64;
/// What a table entry costs, with the slack of a table that has just grown.
const ENTRY_BYTES: u64 = 96;

enum Block {
    /// The pattern again, so only its generation is kept.
    Pattern(u16),
    Bytes(Box<[u8]>),
}

impl Block {
    fn cost(&self) -> u64 {
        match self {
            Self::Pattern(_) => ENTRY_BYTES,
            Self::Bytes(bytes) => ENTRY_BYTES + bytes.len() as u64,
        }
    }
}

/// A drive of any size that holds only what was written.
pub struct MemoryStore {
    block_shift: u32,
    origin: Origin,
    shards: [RwLock<HashMap<u64, Block>>; SHARDS],
    used: AtomicU64,
    limit: u64,
}

impl MemoryStore {
    /// An unwritten store. Writes fail once they fill half of the available memory.
    pub fn new(block_shift: u32, origin: Origin) -> Arc<Self> {
        let shards = std::array::from_fn(|_| RwLock::default());
        let limit = system::available_memory() / 2;
        Arc::new(Self { block_shift, origin, shards, used: AtomicU64::new(0), limit })
    }

    fn shard(&self, offset: u64) -> &RwLock<HashMap<u64, Block>> {
        &self.shards[(offset >> self.block_shift >> 3) as usize % SHARDS]
    }

    fn read(&self, offset: u64, data: &mut [u8]) {
        let size = 1 << self.block_shift;
        for (at, block) in (offset..).step_by(size).zip(data.chunks_exact_mut(size)) {
            match self.shard(at).read().get(&at) {
                None => pattern::fill(block, self.origin.offset(at), 0),
                Some(Block::Pattern(generation)) => {
                    pattern::fill(block, self.origin.offset(at), *generation)
                }
                Some(Block::Bytes(bytes)) => block.copy_from_slice(bytes),
            }
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Status {
        let size = 1 << self.block_shift;
        for (at, bytes) in (offset..).step_by(size).zip(data.chunks_exact(size)) {
            let block = pattern::generation_of(bytes, self.origin.offset(at))
                .map_or_else(|| Block::Bytes(bytes.into()), Block::Pattern);
            if self.used.load(Ordering::Relaxed) > self.limit {
                return Status::CAPACITY_EXCEEDED;
            }
            let cost = block.cost();
            let freed = self.shard(at).write().insert(at, block).map_or(0, |old| old.cost());
            if cost != freed {
                self.used.fetch_add(cost.wrapping_sub(freed), Ordering::Relaxed);
            }
        }
        Status::SUCCESS
    }
}

impl Store for MemoryStore {
    fn session(self: Arc<Self>) -> Box<dyn Session> {
        Box::new(MemorySession { store: self, scratch: Vec::new() })
    }

    fn engine(&self) -> String {
        "memory".into()
    }
}

struct MemorySession {
    store: Arc<MemoryStore>,
    scratch: Vec<u8>,
}

impl MemorySession {
    fn read(&mut self, operation: &Operation<'_>) {
        // A write that this read must see completed before the read was submitted.
        let unwritten = self.store.used.load(Ordering::Relaxed) == 0;
        if unwritten && operation.segments.iter().all(|segment| segment.length % 8 == 0) {
            // No command of a stripe crosses the end of a unit.
            let mut at = self.store.origin.offset(operation.offset);
            for segment in operation.segments {
                // SAFETY: `operation.map` keeps it allocated, and it is ours until we complete.
                pattern::fill(
                    unsafe { slice::from_raw_parts_mut(segment.start, segment.length) },
                    at,
                    0,
                );
                at += segment.length as u64;
            }
            return;
        }
        self.scratch.resize(operation.length as usize, 0);
        self.store.read(operation.offset, &mut self.scratch);
        // SAFETY: `operation.map` keeps the segments allocated.
        unsafe { walk::scatter(&self.scratch, operation.segments) };
    }
}

impl Session for MemorySession {
    fn start(&mut self, operation: &Operation<'_>) -> Option<Status> {
        match operation.action {
            Action::Read => self.read(operation),
            Action::Write { .. } => {
                // SAFETY: `operation.map` keeps the segments allocated.
                unsafe { walk::gather(operation.segments, &mut self.scratch) };
                return Some(self.store.write(operation.offset, &self.scratch));
            }
            Action::Flush => {}
        }
        Some(Status::SUCCESS)
    }
}
