//! A userspace NVMe driver with which GPU kernels read drives and files.
//!
//! The modules are public so that the project's tools and tests can use them. They are not a stable
//! interface, and are hidden from the documentation; `docs/architecture.md` describes them.
//! Imports point one way, from the bottom of this list to the top.

mod error;
#[doc(hidden)]
pub mod units;

#[doc(hidden)]
pub mod pattern;

#[doc(hidden)]
pub mod spec;

#[doc(hidden)]
pub mod dma;

#[doc(hidden)]
pub mod system;

#[doc(hidden)]
pub mod soft;

#[doc(hidden)]
pub mod transport;

#[doc(hidden)]
pub mod driver;

#[doc(hidden)]
pub mod gpu;

#[doc(hidden)]
pub mod storage;

#[doc(hidden)]
pub use error::{Error, ErrorKind, Result};
