//! Test overrides, by which a device behaves as a lesser one.

use std::env;

use nvm_gpu::internals::cuda::DeviceInfo;

/// Whether `NVM_TEST_GPU_IS` has this word.
pub fn is(wanted: &str) -> bool {
    env::var("NVM_TEST_GPU_IS").is_ok_and(|words| words.split(',').any(|word| word == wanted))
}

/// Applies those that describe a device.
pub fn apply(info: &mut DeviceInfo) {
    info.peer_dma &= !is("geforce");
    info.orders_peer_writes &= !is("unordered");
    info.registers_read_only &= !is("unpinnable");
    info.registers_host_memory &= !is("confidential");
    info.watchdog |= is("display");
}
