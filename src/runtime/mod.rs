//! The public API, and the only implementation of each of its objects. The C and Python interfaces
//! convert arguments and errors, and call this.

mod access;
mod array;
mod buffer;
mod drive;
mod gather;
mod gpu;
mod handle;
mod header;
mod info;
#[cfg(feature = "internals")]
mod internals;
mod launch;
mod open_drive;
mod pins;
mod queues;
mod range_lock;
mod scope;
mod source;
mod table;
mod unchecked;

pub use array::{Array, ArrayCounts, ArrayOptions};
#[cfg(feature = "internals")]
pub use array::{cache::ArrayShape, sys};
pub use buffer::Buffer;
pub use drive::{Drive, OpenOptions};
pub use gpu::{Item, RowIndex, compile};
pub use info::Info;
pub use queues::{QueueOptions, Queues};
pub use scope::{ArrayArg, BufferArg, DriveArg, Scope};
pub use table::{Stats, Table, TableOptions};
#[cfg(feature = "internals")]
pub use {
    gather::{CACHED_GATHER, GATHER, IN_PLACE, SORT},
    launch::SWEEP,
};

/// For callers whose CUDA handles and memory do not come from cudarc, such as bindings for other
/// languages. Their queues and buffers belong to no stream, and are `Queues<()>` and `Buffer<()>`.
pub mod raw {
    pub use super::gpu::{Gpu, Output};
    pub use crate::{
        cuda::{Stream, search_packages},
        units::parse_size,
        volume::Indices,
    };
}
