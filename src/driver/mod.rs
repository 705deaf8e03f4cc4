//! The NVMe driver of one controller: bring-up, admin commands, namespaces and the CPU queue pair.

mod admin;
mod bringup;
mod controller;
mod doorbell;
mod namespace;
mod queue;
mod queue_set;
mod quirks;
mod ring;

pub use controller::Controller;
pub use namespace::Namespace;
pub use queue::QueuePair;
pub use queue_set::QueueSet;
pub use ring::{RingShape, wait_for};
