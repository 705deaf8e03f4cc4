//! The CPU's side of lists, in which a kernel names hundreds of runs of files at once.
//!
//! Threads copy just those bytes between the page cache and pinned memory. What is not cached goes to the
//! disk, and holds up no other list. `include/nvm/detail/list.h` has the protocol.
//!
//! No thread here makes a CUDA call, since one could wait for the very kernel that is waiting for it.

mod disk;
mod ring;
mod server;
#[rustfmt::skip]
pub mod sys;
mod worker;

pub use ring::ListFailures;
pub use server::{ListOptions, ListServer, OpenRing};
