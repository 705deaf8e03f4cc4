//! NVMe: the specification, a driver for it, and a controller in software.

pub mod dma;
pub mod driver;
pub mod soft;
pub mod spec;
pub mod transport;
pub mod volume;
