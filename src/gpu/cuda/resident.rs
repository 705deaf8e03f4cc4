//! Streams for resident kernels. CUDA feeds a context's streams through a few hardware connections,
//! and work that shares one with a resident kernel would wait for ever.

use std::{env, sync::Arc};

use cudarc::driver::sys as cu;
use parking_lot::Mutex;

use super::context::Context;
use crate::{Result, dma::Guard, error, gpu::StreamHandle};

/// The variable from which CUDA, as it starts, takes the number of connections.
pub const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const USUAL_CONNECTIONS: usize = 8;
const MOST_CONNECTIONS: usize = 32;
/// Our copies, our kernels, and the default stream.
const OTHER_STREAMS: usize = 3;

/// A context's streams for resident kernels, and whether each is taken. They are used again, since a
/// new one may be given any connection.
#[derive(Default)]
pub struct Residents(Mutex<Vec<(StreamHandle, bool)>>);

impl Residents {
    pub fn streams(&self) -> Vec<cu::CUstream> {
        self.0.lock().iter().map(|(stream, _)| stream.0 as cu::CUstream).collect()
    }
}

struct Lease(Arc<Context>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.residents.0.lock()[self.1].1 = false;
    }
}

pub fn lease(context: &Arc<Context>) -> Result<(StreamHandle, Guard)> {
    let mut streams = context.residents.0.lock();
    let index = streams.iter().position(|(_, taken)| !taken).unwrap_or(streams.len());
    if index == streams.len() {
        let asked = env::var(CONNECTIONS).ok().and_then(|text| text.parse().ok());
        let connections = asked.unwrap_or(USUAL_CONNECTIONS).min(MOST_CONNECTIONS);
        let most = connections.saturating_sub(OTHER_STREAMS).max(1);
        if index >= most {
            return Err(error!(
                Unsupported,
                "CUDA's {connections} connections to the GPU leave room for {most} emu-gpu drives"
            )
            .with_help(format!("set {CONNECTIONS}={MOST_CONNECTIONS}, or use fewer")));
        }
        streams.push((StreamHandle(context.new_stream()? as usize), false));
    }
    streams[index].1 = true;
    Ok((streams[index].0, Box::new(Lease(context.clone(), index))))
}
