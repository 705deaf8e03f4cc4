//! Which batches share queues or lists, and the size of the queues that suit them.

use super::{TableState, sort::RUN_BYTES, sys};
use crate::{
    cuda::DeviceInfo,
    engine::source::Source,
    nvme::volume::{Rows, Volume},
    queue::QueueConfig,
};

/// Longer rows are read in pieces. A warp copies its lanes' pieces one by one, so larger ones
/// would leave too few warps to fill the link.
const LARGEST_SLOT: u64 = 8 << 10;
/// What each queue has in flight. With more, the bounce pool outgrows the caches of a software
/// controller's threads, and the rate falls.
const BYTES_PER_QUEUE: u64 = 512 << 10;
const THREADS_PER_QUEUE: u64 = 128;
/// A disk needs many reads in flight, however few CPUs serve it.
const LEAST_QUEUES: u32 = 16;

/// The most bytes that one lane reads for a row, on a drive with blocks of `block` bytes.
pub fn slot_bytes(rows: &Rows, block: u64) -> u64 {
    rows.widest_span(block).min(LARGEST_SLOT).next_power_of_two().max(block).max(RUN_BYTES)
}

/// Batches with the same key share their queues, or the server of their lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    /// The id of the CUDA context.
    pub context: u64,
    /// The most bytes in one command, which are a slot's. It is 0 where the drive is asked by list.
    pub(super) command_bytes: u64,
    /// The table whose cache the reads fill.
    pub cache_of: Option<u64>,
    /// Whether that cache is slots, which acquires fill.
    pub has_slots: bool,
    /// Whether its commands are writes.
    pub writes: bool,
}

impl Key {
    pub fn of(context: u64, table: &TableState, source: &Source) -> Self {
        let block_bytes = source.storage().block_bytes();
        let command_bytes =
            if source.serves_by_list() { 0 } else { slot_bytes(&table.rows, block_bytes) };
        let cache_of = table.has_row_cache().then_some(table.id);
        Self { context, command_bytes, cache_of, has_slots: false, writes: false }
    }

    pub fn with_cache_of(self, table: &TableState) -> Self {
        Self { cache_of: Some(table.id), ..self }
    }

    pub fn with_slots_of(self, table: &TableState) -> Self {
        Self { has_slots: true, ..self.with_cache_of(table) }
    }

    /// All of a context's writes have one key, since they must share their locks.
    pub fn of_writes(context: u64, source: &Source) -> Self {
        let command_bytes = if source.serves_by_list() { 0 } else { 1 << sys::NVM_WINDOW_SHIFT };
        Self { context, command_bytes, cache_of: None, has_slots: false, writes: true }
    }

    pub fn is_by_list(&self) -> bool {
        self.command_bytes == 0
    }

    pub fn queue_config(&self, device: &DeviceInfo, volume: &Volume) -> QueueConfig {
        let useful = volume.transports().map(|transport| transport.useful_queues());
        let queues = u64::from(useful.fold(LEAST_QUEUES, u32::max));
        let threads = queues * (BYTES_PER_QUEUE / self.command_bytes).min(THREADS_PER_QUEUE);
        let threads = threads.next_multiple_of(32).min(device.resident_threads.into());
        QueueConfig { threads, request_bytes: self.command_bytes, ..QueueConfig::default() }
    }
}
