//! The public handles. They check that they are open, and leave the work to the engine. The C and Python
//! interfaces convert arguments and errors, and call these.

mod array;
mod buffer;
mod checkpoint;
mod create;
mod drive;
mod gpu;
mod handle;
#[cfg(feature = "internals")]
mod internals;
mod load;
mod passthrough;
mod queues;
mod ranges;
mod scope;
mod slots;
mod table;

pub use array::{Array, ArrayOptions};
pub use buffer::Buffer;
pub use checkpoint::Checkpoint;
pub use drive::{Drive, OpenOptions};
pub use gpu::{Item, RowIndex, compile};
pub use passthrough::{Command, Completion};
pub use queues::{QueueOptions, Queues};
pub use scope::{ArrayArg, BufferArg, DriveArg, Scope};
pub use table::{Stats, Table, TableOptions};

pub use crate::engine::{array::ArrayCounts, info::Info};

/// For callers whose CUDA handles and memory do not come from cudarc, such as bindings for other
/// languages. Their queues and buffers belong to no stream, and are `Queues<()>` and `Buffer<()>`.
pub mod raw {
    #[doc(hidden)]
    pub use crate::{engine::save::NewFile, file::Header, system::available_memory};
    /// The headers' parsers, for the Python package.
    #[doc(hidden)]
    pub mod format {
        pub use crate::format::*;
    }
    pub use crate::{
        cuda::{Stream, search_packages},
        engine::{
            exit::finish_all,
            load::{Runs, Strided},
            memory::{Gpu, Input, Output},
        },
        nvme::volume::{Indices, Ranges},
        units::parse_size,
    };
}
