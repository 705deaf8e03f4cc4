//! CUDA feeds a context's streams through a few hardware connections, and work that shares one with
//! a resident kernel would wait for ever. So only so many `emu-gpu` drives can be open at once.

use std::env;

use nvm_gpu::{Result, error, internals::cuda::DeviceInfo};
use parking_lot::Mutex;

/// The variable from which CUDA, as it starts, takes the number of connections.
pub const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const USUAL_CONNECTIONS: usize = 8;
const MOST_CONNECTIONS: usize = 32;
/// The library's copies, its kernels, and the default stream.
const OTHER_STREAMS: usize = 3;

/// The context of each connection that is taken.
static TAKEN: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// One resident kernel's claim on a connection.
pub struct Connection(u64);

impl Connection {
    pub fn take(device: &DeviceInfo) -> Result<Self> {
        let asked = env::var(CONNECTIONS).ok().and_then(|text| text.parse().ok());
        let connections = asked.unwrap_or(USUAL_CONNECTIONS).min(MOST_CONNECTIONS);
        let (most, mut taken) = (connections.saturating_sub(OTHER_STREAMS).max(1), TAKEN.lock());
        if !device.is_simulator()
            && taken.iter().filter(|&&it| it == device.context).count() >= most
        {
            return Err(error!(
                Unsupported,
                "CUDA's {connections} connections to the GPU leave room for {most} emu-gpu drives"
            )
            .with_help(format!("set {CONNECTIONS}={MOST_CONNECTIONS}, or use fewer")));
        }
        taken.push(device.context);
        Ok(Self(device.context))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock();
        if let Some(index) = taken.iter().position(|&context| context == self.0) {
            taken.swap_remove(index);
        }
    }
}
