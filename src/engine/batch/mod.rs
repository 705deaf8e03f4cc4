//! Moving rows and ranges between a drive and a caller's GPU memory, by indices and offsets that stay
//! on the GPU. A scatter is a gather's kernels run the other way, so both are called gathers here.

mod commands;
mod faults;
mod gatherer;
mod kernels;
mod lineup;
mod plan;
mod recent;
mod records;
mod row_cache;
#[rustfmt::skip]
mod sys;
mod work;

pub use commands::{GATHER, SCATTER};
pub use gatherer::{Call, Gatherer};
pub use kernels::{IN_PLACE, PLAN_RANGES, SORT};
pub use plan::{Key, TableState};
pub use row_cache::{ROW_CACHE, ROW_COPY, check_cache_size};
pub use work::Operation;
