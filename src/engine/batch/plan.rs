//! What a gather needs to know of its table, and the size of the queues that suit it.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::sys;
use crate::{
    Error, Result,
    cuda::DeviceInfo,
    engine::header::Header,
    nvme::volume::{Rows, Volume},
    queue::QueueConfig,
};

/// Longer rows are read in pieces. A warp copies its lanes' pieces one by one, so larger ones
/// would leave too few warps to fill the link.
const LARGEST_SLOT: u64 = 8 << 10;
/// Room for neighbouring small rows to share a command.
const LEAST_COMMAND: u64 = 4096;
/// What each queue has in flight. With more, the bounce pool outgrows the caches of a software
/// controller's threads, and the rate falls.
const BYTES_PER_QUEUE: u64 = 512 << 10;
const THREADS_PER_QUEUE: u64 = 128;
/// A disk needs many reads in flight, however few CPUs serve it.
const LEAST_QUEUES: u32 = 16;

/// A table's rows, and the failure that no call has returned yet.
pub struct TableState {
    /// It is never reused.
    pub id: u64,
    /// Lives for as long as a table does. A read of a range has none.
    pub life: Option<Arc<()>>,
    pub header: Option<Arc<Header>>,
    pub rows: Rows,
    pub cache_bytes: Option<u64>,
    failure: Mutex<Option<Error>>,
}

impl TableState {
    pub fn new(rows: Rows, cache_bytes: Option<u64>, header: Option<Arc<Header>>) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: IDS.fetch_add(1, Relaxed),
            life: Some(Arc::new(())),
            header,
            rows,
            cache_bytes,
            failure: Mutex::default(),
        })
    }

    /// For one read or write of a range.
    pub fn of_range(rows: Rows) -> Arc<Self> {
        let (life, header, cache_bytes, failure) = Default::default();
        Arc::new(Self { id: u64::MAX, life, header, rows, cache_bytes, failure })
    }

    /// Whether `life` is this table's.
    pub fn is(&self, life: &Weak<()>) -> bool {
        self.life.as_ref().is_some_and(|own| Arc::as_ptr(own) == life.as_ptr())
    }

    /// The same table with no failure, for a call whose failure no other thread may take.
    pub fn for_one_call(&self) -> Arc<Self> {
        let (life, header, rows) = (self.life.clone(), self.header.clone(), self.rows.clone());
        Arc::new(Self { life, header, rows, failure: Mutex::default(), ..*self })
    }

    /// Keeps `error`, unless an earlier one is still pending.
    pub(super) fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
    }

    pub fn take_failure(&self) -> Result<()> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }
}

/// The most bytes that one lane reads for a row.
pub fn slot_bytes(rows: &Rows, volume: &Volume) -> u64 {
    let block = volume.block_bytes();
    rows.widest_span(block).min(LARGEST_SLOT).next_power_of_two().max(block)
}

/// Gathers with the same key share their queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    /// The id of the CUDA context.
    pub context: u64,
    /// The most bytes in one command: at least a slot's.
    pub(super) command_bytes: u64,
    /// The table whose cache the reads fill.
    pub cache_of: Option<u64>,
    /// Whether its commands are writes.
    pub writes: bool,
}

impl Key {
    pub fn of(context: u64, table: &TableState, volume: &Volume) -> Self {
        let command_bytes = slot_bytes(&table.rows, volume).max(LEAST_COMMAND);
        Self {
            context,
            command_bytes,
            cache_of: table.cache_bytes.map(|_| table.id),
            writes: false,
        }
    }

    /// All of a context's writes have one key, since they must share their locks.
    pub fn of_writes(context: u64) -> Self {
        Self { context, command_bytes: 1 << sys::NVM_WINDOW_SHIFT, cache_of: None, writes: true }
    }

    pub fn queue_config(&self, device: &DeviceInfo, volume: &Volume) -> QueueConfig {
        let useful = volume.transports().map(|transport| transport.useful_queues());
        let queues = u64::from(useful.fold(LEAST_QUEUES, u32::max));
        let threads = queues * (BYTES_PER_QUEUE / self.command_bytes).min(THREADS_PER_QUEUE);
        let threads = threads.next_multiple_of(32).min(device.resident_threads.into());
        QueueConfig { threads, request_bytes: self.command_bytes, ..QueueConfig::default() }
    }
}
