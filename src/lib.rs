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

// `docs/architecture.md` describes the modules, and says which may import which.
mod api;
mod cuda;
mod engine;
mod error;
mod file;
mod format;
mod log;
mod nvme;
mod pattern;
mod poll;
mod queue;
mod system;
mod units;
mod wait;

pub use api::{
    Array, ArrayArg, ArrayCounts, ArrayOptions, Buffer, BufferArg, Checkpoint, Command, Completion,
    Drive, DriveArg, Info, Item, OpenOptions, QueueOptions, Queues, RowIndex, Scope, Stats, Table,
    TableOptions, compile, raw,
};
/// The version of cudarc whose types this crate takes.
pub use cudarc;
pub use engine::batch::Slots;
pub use error::{Error, ErrorKind, Result};
pub use file::{FilePart, PageCache};
pub use format::{DType, NewTensor, TensorInfo};
pub use queue::Path;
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
    expose!(wait units pattern system file cuda queue engine);
    pub use crate::nvme::*;
}
