//! Serving GPUs from CPU threads. A GPU asks for work with a store to memory, which wakes nobody, so the
//! workers of software controllers and of lists are polled.

mod pollable;
mod pollers;
mod yielder;

pub use pollable::{Listing, Pollable, Polled};
pub use pollers::{Pollers, SUPERVISOR_INTERVAL};
