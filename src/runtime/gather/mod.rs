//! Moving rows and ranges between a drive and a caller's GPU memory, by indices and offsets that stay
//! on the GPU. A scatter is a gather's kernels run the other way, so both are called gathers here.

mod commands;
mod faults;
mod gatherer;
mod kernels;
mod plan;
mod recent;
mod records;
#[rustfmt::skip]
mod sys;
mod work;

pub use commands::{CACHED_GATHER, EVICT, GATHER, SCATTER};
pub use gatherer::{Call, Gatherer};
pub use kernels::{IN_PLACE, PLAN_RANGES, SORT};
pub use plan::{Key, TableState};
pub use work::Operation;
