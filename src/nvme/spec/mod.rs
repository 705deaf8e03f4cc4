//! NVMe as plain data. Nothing here does I/O.

mod command;
mod completion;
pub mod effects;
mod identify;
pub mod log;
pub mod registers;
mod status;

pub use command::{Command, Prps, admin, io};
pub use completion::Completion;
pub use identify::{
    ControllerData, HostMemoryWish, IDENTIFY_BYTES, NamespaceData, namespace_list, text,
};
pub use status::Status;

/// The controller memory page that we program: the smallest there is, and the one Linux uses.
pub const PAGE: u64 = 4096;

/// A flush may have a whole write cache to move, so it gets this many timeouts.
pub const FLUSH_TIMEOUTS: u32 = 30;

#[cfg(target_endian = "big")]
compile_error!("NVMe structures are laid out for little-endian machines");
