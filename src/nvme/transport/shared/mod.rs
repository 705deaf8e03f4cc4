//! A drive that `nvm-ctl serve` shares: the protocol, and its client.

mod board;
mod client;
mod emulated;
pub mod protocol;
mod socket;

pub use board::{Board, SetState};
pub use client::Client;
pub use emulated::ServedEmu;
pub use socket::{Socket, socket_directory, socket_path};
