//! What programs use: opening a drive by name, and guarding what is on it.

mod drive;
mod overwrite;
mod target;

pub use drive::{Drive, DriveOptions};
pub use overwrite::{Survey, survey};
pub use target::Target;
