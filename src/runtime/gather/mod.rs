//! Gathering rows into a caller's GPU memory, by indices that stay on the GPU.

mod gatherer;
mod kernel;
mod plan;
#[rustfmt::skip]
mod sys;

pub use gatherer::Gatherer;
pub use kernel::{CACHED_GATHER, GATHER};
pub use plan::{Key, TableState};
