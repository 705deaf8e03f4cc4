//! GPUs and their queues: a device trait over CUDA and the host build, compilation, GPU memory, the
//! host side of the GPU queues, and `emu-gpu`.

mod buffer;
pub mod cuda;
mod device;
mod doorbells;
pub mod emu;
mod failure;
mod geometry;
pub mod host;
mod legs;
mod memory;
mod options;
mod path;
mod peer;
mod pinned;
mod pretence;
mod program;
mod queues;
mod referee;
mod run;
#[rustfmt::skip]
pub mod sys;

pub use buffer::Buffer;
pub use device::{Device, DeviceInfo, Function, Grid, Idle, Launch, Shared, StreamHandle};
pub use doorbells::DoorbellKind;
pub use legs::{Leg, Legs, RING};
pub use memory::DeviceMemory;
pub use options::{Ordering, Path, Placement, QueueOptions};
pub use path::PROBE;
pub use peer::{PeerMemory, SharedPeerMemory};
pub use pinned::PinnedBytes;
pub use program::{HEADERS, Kernel, Program};
pub use queues::GpuQueues;
pub use run::{Outcome, Session, Watch};
