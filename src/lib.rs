//! A userspace NVMe driver with which GPU kernels read drives and files.
//!
//! [`Drive`] opens an NVMe drive or any file, and reads and writes it from the CPU:
//!
//! ```
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("greeting");
//! std::fs::write(&path, "hello, world")?;
//! let drive = nvm_gpu::Drive::open(&path)?;
//! let mut word = [0; 5];
//! drive.read_at(&mut word, 7)?;
//! assert_eq!(&word, b"world");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Queues`] lend it to your own kernels, in your [`cudarc`] context and on your stream. This
//! program needs a GPU:
//!
//! ```no_run
#![doc = include_str!("../examples/read.rs")]
//! ```
//!
//! What is not on these pages is for the project's own tools, and may change in any release.

// Imports point one way, from the bottom of this list to the top. `docs/architecture.md` describes
// the modules.
mod error;
#[doc(hidden)]
pub mod units;

#[doc(hidden)]
pub mod pattern;

#[doc(hidden)]
pub mod spec;

#[doc(hidden)]
pub mod dma;

#[doc(hidden)]
pub mod system;

#[doc(hidden)]
pub mod soft;

#[doc(hidden)]
pub mod transport;

#[doc(hidden)]
pub mod driver;

#[doc(hidden)]
pub mod gpu;

#[doc(hidden)]
pub mod storage;

mod api;

pub use api::*;
/// The version of cudarc whose types this crate takes.
pub use cudarc;
pub use error::{Error, ErrorKind, Result};
