//! What a batch needs to know of its table.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{
    engine::{failure::PendingFailure, header::TableHeader},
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
    pub rows: Rows,
    pub cache_bytes: Option<u64>,
    pub failure: PendingFailure,
}

impl TableState {
    pub fn new(
        rows: Rows,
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
            cache_bytes,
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
            cache_bytes: None,
            failure,
        })
    }

    /// This table with no failure, for a call whose failure no other thread may take.
    pub fn for_one_call(&self) -> Arc<Self> {
        Arc::new(Self {
            host_counts: self.host_counts.clone(),
            header: self.header.clone(),
            rows: self.rows.clone(),
            failure: PendingFailure::default(),
            ..*self
        })
    }
}
