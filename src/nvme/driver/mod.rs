//! The NVMe driver of one controller: bring-up, admin commands, namespaces and the CPU queue pair.

mod admin;
mod bringup;
mod command_data;
mod controller;
mod doorbell;
mod host_memory;
mod namespace;
mod pairs;
mod queue;
mod queue_set;
mod quirks;
mod readiness;
mod ring;

pub use command_data::CommandData;
pub use controller::Controller;
pub use namespace::Namespace;
pub use queue::QueuePair;
pub use queue_set::QueueSet;
pub use ring::{RingShape, wait_for};
