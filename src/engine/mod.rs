//! The work behind the public handles: batches, launches and loads, and what keeps them in order.

pub(crate) mod access;
mod acquire;
pub(crate) mod array;
pub(crate) mod batch;
pub(crate) mod coherence;
pub(crate) mod exit;
mod failure;
pub(crate) mod header;
pub(crate) mod info;
pub(crate) mod launch;
pub(crate) mod load;
pub(crate) mod memory;
pub(crate) mod open_drive;
pub(crate) mod save;
pub(crate) mod source;
mod staging;
mod timeline;

#[cfg(feature = "internals")]
pub use self::{
    array::{SWEEP, cache::ArrayShape, sys},
    batch::{
        GATHER, IN_PLACE, LIST_READS, LIST_WRITES, PLAN_RANGES, ROW_CACHE, ROW_COPY, SCATTER,
        SLOT_CACHE, SORT,
    },
};
