//! For tests, a device can pretend to be a lesser one.

use std::env;

use super::DeviceInfo;

impl DeviceInfo {
    /// Applies the words in `NVM_TEST_GPU_IS`.
    pub(super) fn pretending(self) -> Self {
        let words = env::var("NVM_TEST_GPU_IS").unwrap_or_default();
        let is = |wanted| words.split(',').any(|word| word == wanted);
        Self {
            peer_dma: self.peer_dma && !is("geforce"),
            orders_peer_writes: self.orders_peer_writes && !is("unordered"),
            watchdog: self.watchdog || is("display"),
            ..self
        }
    }
}
