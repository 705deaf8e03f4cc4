//! What programs use: opening a drive by name, and guarding what is on it.

mod drive;
mod io_buffer;
mod stream;
mod survey;
mod target;

pub use drive::{Drive, DriveOptions};
pub use io_buffer::IoBuffer;
pub use stream::Stream;
pub use survey::{Survey, blank_share, survey};
pub use target::Target;
