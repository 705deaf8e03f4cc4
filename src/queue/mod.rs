//! The host side of GPU queues: their geometry, route, memory, doorbells and timeouts.

mod buffer;
mod config;
mod doorbells;
mod failure;
mod geometry;
mod mapped_file;
mod memory;
mod open;
mod peers;
mod probe;
mod queues;
mod route;
mod run;
#[rustfmt::skip]
pub mod sys;
mod timeout;

pub use buffer::Buffer;
pub use config::{Ordering, Path, Placement, QueueConfig};
pub use doorbells::{DoorbellKind, GpuDoorbells};
pub use peers::{PeerSupport, check_untranslated};
pub use probe::PROBE;
pub use queues::GpuQueues;
pub use route::{Candidates, Route};
pub use run::{Outcome, Progress};

const _: () = assert!(sys::NVM_FLUSH_TIMEOUTS == crate::nvme::spec::FLUSH_TIMEOUTS);
