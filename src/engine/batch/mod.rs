//! Batches: moving rows and ranges between a drive and a caller's GPU memory, by indices and offsets that
//! stay on the GPU. A batch is a gather or a scatter.

mod commands;
mod faults;
mod kernels;
mod key;
mod plan;
mod recent;
mod records;
mod row_cache;
mod runner;
mod scratch;
#[rustfmt::skip]
mod sys;
mod table;
mod work;

pub use commands::{GATHER, SCATTER};
pub use kernels::{IN_PLACE, PLAN_RANGES, SORT};
pub use key::Key;
pub use row_cache::{ROW_CACHE, ROW_COPY, check_cache_size};
pub use runner::{Call, Runner};
pub use table::TableState;
pub use work::Operation;
