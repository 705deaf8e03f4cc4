//! The server behind `nvm-ctl serve`. It owns a drive's admin queue and resets, and lends queue pairs.

mod access;
pub mod block_io;
mod emulated;
pub mod export;
mod ledger;
mod listener;
mod session;

pub use access::Access;
pub use ledger::SharedDrive;
pub use listener::Listener;
pub use session::Session;
