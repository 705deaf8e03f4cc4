//! `emu-gpu`: a controller whose I/O queues a resident GPU kernel serves.
//!
//! It runs the direct path's code without hardware, and is fast enough to find the queue's ceiling.
//! It shows nothing about PCIe ordering. A resident kernel blocks lazy loading, frees and
//! device-wide waits, so it runs only from `begin_io` to `end_io`.

mod backend;
mod connections;

pub use backend::{CONTROLLER, EmuGpu, HEAD_BYTES, HEADS_ONLY};
pub use connections::CONNECTIONS;
