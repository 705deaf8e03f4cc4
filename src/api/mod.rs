//! The stable interface. It only wraps `storage`, so that all below it may change.

mod array;
mod buffer;
mod drive;
mod queues;
mod scope;
#[cfg(test)]
mod tests;

pub use array::{Array, ArrayCounts, ArrayOptions};
pub use buffer::Buffer;
pub use drive::{Drive, OpenOptions};
pub use queues::{Path, QueueOptions, Queues, compile};
pub use scope::{ArrayArg, BufferArg, DriveArg, Scope};
