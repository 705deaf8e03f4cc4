//! What the tools read from sysfs and procfs, and moving drives between drivers.

pub mod binding;
pub mod holders;
pub mod preflight;
pub mod topology;

use std::env;

use nvm_gpu::internals::system::Machine;

/// This machine, or the tree that a test has built.
pub fn current() -> Machine {
    env::var_os("NVM_TEST_ROOT").map_or_else(Machine::this, Machine::at)
}
