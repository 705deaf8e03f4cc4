//! Memory that a drive reads and writes: typed addresses and sizes, regions, and PRPs.

mod barrier;
mod layout;
mod mapping;
mod memory;
mod poison;
pub mod prp;
mod size;

pub use barrier::{barrier, read_barrier};
pub use layout::{Layout, Span};
pub use mapping::{BusAddr, Contiguity, DmaMemory, Mapping, Peer};
pub use memory::{Guard, HostMemory, Memory};
pub use poison::Poison;
pub use size::{Capacity, Length};

/// The unit in which GPU memory is pinned, and within which it is contiguous on the bus.
pub const GPU_PAGE: u64 = 64 << 10;
