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
//! [`Queues`] let your own kernels use it, in your [`cudarc`] context and on your stream. This
//! program needs a GPU:
//!
//! ```no_run
#![doc = include_str!("../examples/read.rs")]
//! ```
//!
//! A [`Table`] gathers rows with a kernel of ours, so you need none. [`raw`] is for callers whose
//! CUDA handles do not come from cudarc.

// Some accessors of the library's own types serve only the tools.
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]

// Each module imports only those above it in this list. `docs/architecture.md` describes them.
mod spec;

mod error;

mod log;

mod wait;

mod units;

mod pattern;

mod dma;

mod system;

mod soft;

mod transport;

mod driver;

mod volume;

mod cuda;

mod queue;

mod runtime;

/// The version of cudarc whose types this crate takes.
pub use cudarc;
pub use error::{Error, ErrorKind, Result};
pub use queue::Path;
/// [`Path`], under a name that does not clash with [`std::path::Path`].
pub use queue::Path as DataPath;
pub use runtime::{
    Array, ArrayArg, ArrayCounts, ArrayOptions, Buffer, BufferArg, Command, Completion, Drive,
    DriveArg, Info, Item, OpenOptions, QueueOptions, Queues, RowIndex, Scope, Stats, Table,
    TableOptions, compile, raw,
};
pub use soft::file::{FilePart, PageCache};
pub use wait::interruptible;
#[cfg(not(feature = "internals"))]
use {cuda::program, error::error};

/// What the project's own tools, simulator and tests need. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident)*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose!(spec wait units pattern dma system soft transport driver volume cuda queue runtime);
}
