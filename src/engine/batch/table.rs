//! What a batch needs to know of its table.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use parking_lot::Mutex;

use super::stack::Stack;
use crate::{
    Result,
    engine::{failure::PendingFailure, header::TableHeader},
    error,
    file::Served,
    nvme::volume::Rows,
};

/// A table's rows, and the failure that no call has returned yet.
pub struct TableState {
    /// No other table ever has this id.
    pub id: u64,
    /// What the CPU's gathers have read. It lives for as long as the table does, which tells a GPU's record
    /// when that has gone. A read of one range has none.
    pub host_counts: Option<Arc<Mutex<Served>>>,
    pub header: Option<Arc<TableHeader>>,
    /// Of a stack, this is one row that spans all of its parts.
    pub rows: Rows,
    pub stack: Option<Arc<Stack>>,
    pub cache_bytes: Option<u64>,
    /// Whether its cache has become slots.
    pub uses_slots: Arc<AtomicBool>,
    pub failure: PendingFailure,
}

impl TableState {
    pub fn new(
        rows: Rows,
        stack: Option<Stack>,
        cache_bytes: Option<u64>,
        header: Option<Arc<TableHeader>>,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (id, host_counts) = (IDS.fetch_add(1, Relaxed), Some(Arc::default()));
        Arc::new(Self {
            id,
            host_counts,
            header,
            rows,
            stack: stack.map(Arc::new),
            cache_bytes,
            uses_slots: Arc::default(),
            failure: PendingFailure::default(),
        })
    }

    /// A table for one read or write of a range.
    pub fn of_range(rows: Rows) -> Arc<Self> {
        let failure = PendingFailure::default();
        Arc::new(Self {
            id: u64::MAX,
            host_counts: None,
            header: None,
            rows,
            stack: None,
            cache_bytes: None,
            uses_slots: Arc::default(),
            failure,
        })
    }

    /// The number of rows.
    pub fn count(&self) -> u64 {
        self.stack.as_ref().map_or(self.rows.count, |stack| stack.rows)
    }

    pub fn row_bytes(&self) -> u64 {
        self.stack.as_ref().map_or(self.rows.row_bytes, |stack| stack.row_bytes)
    }

    /// An error if it is a stack, whose rows have no one place on the drive.
    pub fn check_has_rows(&self) -> Result<()> {
        if self.stack.is_none() {
            return Ok(());
        }
        Err(error!(Unsupported, "a stack's rows cannot be gathered, joined or written")
            .with_help("acquire them, and use them in their slots"))
    }

    /// Whether its gathers have a cache.
    pub fn has_row_cache(&self) -> bool {
        self.cache_bytes.is_some() && !self.uses_slots.load(SeqCst)
    }

    /// This table with no failure, for a call whose failure no other thread may take.
    pub fn for_one_call(&self) -> Arc<Self> {
        Arc::new(Self {
            host_counts: self.host_counts.clone(),
            header: self.header.clone(),
            rows: self.rows.clone(),
            stack: self.stack.clone(),
            uses_slots: self.uses_slots.clone(),
            failure: PendingFailure::default(),
            ..*self
        })
    }
}
