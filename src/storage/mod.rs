//! What programs use: opening a drive by name, reading its bytes and rows, and guarding what is on it.

pub mod array;
mod drive;
mod gather;
mod handle;
mod io_buffer;
mod launcher;
mod manifest;
mod members;
mod process;
mod rows;
mod stand_in;
mod stream;
mod survey;
mod target;

pub use drive::{Drive, DriveOptions};
pub use gather::{CACHED_GATHER, GATHER};
pub use handle::{Handle, HandleOptions, Load};
pub use io_buffer::IoBuffer;
pub use launcher::{Interrupted, Launcher};
pub use manifest::Manifest;
pub use process::ProcessBound;
pub use rows::{Indices, RowCache, Rows, Selection};
pub use stand_in::stand_in;
pub use stream::Stream;
pub use survey::{Survey, blank_share, survey};
pub use target::Target;
