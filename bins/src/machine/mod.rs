//! What the tools read from sysfs and procfs, and moving drives between drivers.

pub mod binding;
pub mod holders;
pub mod preflight;
pub mod topology;
