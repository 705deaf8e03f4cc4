//! The software controller: NVMe registers, queues and PRP walking, over memory or a file.
//!
//! The front end ([`Controller`]) has the registers and the admin queue. A [`Backend`] serves the
//! I/O queues: [`Workers`] on CPU threads, or `emu-gpu`'s kernel. It is strict on purpose, so that
//! what works against it works against a drive.

mod admin;
mod backend;
mod bus;
mod config;
mod faults;
mod files;
mod front;
mod memory;
mod ring;
mod slot;
mod store;
mod timing;
mod walk;
mod worker;
mod workers;

pub use backend::{Backend, Condition, QueueSpec};
pub use bus::{BusMap, WINDOW_SHIFT, WINDOWS, Window};
pub use config::{EmuConfig, Shape};
pub use faults::Faults;
pub use files::serve_files;
pub use front::Controller;
pub use memory::MemoryStore;
pub use store::Store;
pub use timing::Timing;
pub use workers::{Stepper, Threads, Workers};
