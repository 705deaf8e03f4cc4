//! The tools of nvm-gpu. This library exists for their binaries and tests; it is no interface.

#![doc(hidden)]
#![allow(missing_docs)]

mod arguments;
pub mod ctl;
pub mod cuda_bench;
mod flags;
mod guard;
pub mod latency_bench;
pub mod machine;
mod output;
mod process;
mod progress;
mod report;
mod sample;
pub mod serve;
mod stderr;
mod verify;

pub use report::Sweep;
