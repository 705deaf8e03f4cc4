//! The host side of GPU queues: their geometry, route, memory, doorbells and timeouts.

mod buffer;
mod config;
mod doorbells;
mod failure;
mod geometry;
mod memory;
mod open;
mod queues;
mod route;
mod run;
#[rustfmt::skip]
pub mod sys;
mod timeout;

pub use buffer::Buffer;
pub use config::{Ordering, Path, Placement, QueueConfig};
pub use doorbells::{DoorbellKind, GpuDoorbells};
pub use open::PROBE;
pub use queues::GpuQueues;
pub use run::{Outcome, Progress};

const _: () = assert!(sys::NVM_FLUSH_TIMEOUTS == crate::spec::FLUSH_TIMEOUTS);
