//! Many files as one store, with few of them open at a time.
//!
//! Each file has whole pages of the store's addresses, so one mapping shows them all, and a block of
//! the store is a block of one file. A mapping needs no descriptor. A command that it cannot serve
//! opens its file again by name.

mod changes;
mod descriptors;
mod layout;
mod session;
mod store;

pub use layout::FilePart;
pub use store::Joined;
