//! The public API, and the only implementation of each of its objects. The C and Python interfaces
//! convert arguments and errors, and call this.

mod access;
mod array;
mod batch;
mod buffer;
mod create;
mod drive;
mod gpu;
mod handle;
mod header;
mod info;
#[cfg(feature = "internals")]
mod internals;
mod launch;
mod load;
mod open_drive;
mod passthrough;
mod pins;
mod queues;
mod range_lock;
mod ranges;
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
pub use passthrough::{Command, Completion};
pub use queues::{QueueOptions, Queues};
pub use scope::{ArrayArg, BufferArg, DriveArg, Scope};
pub use table::{Stats, Table, TableOptions};
#[cfg(feature = "internals")]
pub use {
    batch::{GATHER, IN_PLACE, PLAN_RANGES, ROW_CACHE, ROW_COPY, SCATTER, SORT},
    launch::SWEEP,
};

/// For callers whose CUDA handles and memory do not come from cudarc, such as bindings for other
/// languages. Their queues and buffers belong to no stream, and are `Queues<()>` and `Buffer<()>`.
pub mod raw {
    pub use super::{
        gpu::{Gpu, Input, Output},
        load::Runs,
    };
    pub use crate::{
        cuda::{Stream, search_packages},
        nvme::volume::{Indices, Ranges},
        units::parse_size,
    };
}
