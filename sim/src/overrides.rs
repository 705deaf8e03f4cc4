//! Test overrides, by which a device behaves as a lesser one.

use std::env;

use nvm_gpu::internals::cuda::DeviceInfo;

/// Applies the words in `NVM_TEST_GPU_IS`.
pub fn apply(info: &mut DeviceInfo) {
    let words = env::var("NVM_TEST_GPU_IS").unwrap_or_default();
    let is = |wanted| words.split(',').any(|word| word == wanted);
    info.peer_dma &= !is("geforce");
    info.orders_peer_writes &= !is("unordered");
    info.watchdog |= is("display");
}
