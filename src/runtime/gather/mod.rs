//! Gathering rows into a caller's GPU memory, by indices that stay on the GPU.

mod faults;
mod gatherer;
mod kernels;
mod plan;
mod reader;
mod recent;
#[rustfmt::skip]
mod sys;

pub use gatherer::Gatherer;
pub use kernels::{IN_PLACE, SORT};
pub use plan::{Key, TableState};
pub use reader::{CACHED_GATHER, GATHER};
