//! The CPU simulator: the same kernels on CPU threads, each lane a coroutine and each warp 32 of
//! them. It tests the algorithm where there is no GPU. Its speed means nothing.

mod bar;
mod block;
mod device;
mod graph;
mod lane;
mod registry;
mod schedule;
mod snapshot;
mod stream;
mod trace;
mod warp;

pub use device::Simulator;
pub use graph::Graph;
pub use schedule::Replay;
pub use trace::Event;
