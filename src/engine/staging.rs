//! Host memory through which loads pass, kept from one load to the next.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Result,
    cuda::{Device, PinnedMemory},
    nvme::{
        dma::{Guard, HostMemory, Length},
        spec::PAGE,
    },
};

/// Pinning takes as long as loading a large tensor does, and a few threads may each load one at a time.
const MOST_KEPT: usize = 4;

/// Memory that is pinned for one CUDA context, or for none.
pub struct Staging {
    pub memory: Arc<HostMemory>,
    context: Option<u64>,
    _pinned: Guard,
}

/// The staging memory of a drive that no load is using.
#[derive(Default)]
pub struct StagingPool(Mutex<Vec<Staging>>);

impl StagingPool {
    /// At least `length` bytes for `device`.
    pub fn take(&self, device: Option<&Arc<dyn Device>>, length: Length) -> Result<Staging> {
        let context = device.map(|device| device.info().context);
        let fits = |kept: &mut Staging| kept.context == context && kept.memory.bytes() >= length.0;
        if let Some(kept) = self.0.lock().extract_if(.., fits).next() {
            return Ok(kept);
        }
        let pinned = device.map(|device| PinnedMemory::new(&**device, length)).transpose()?;
        let memory = match &pinned {
            Some(pinned) => Arc::clone(pinned),
            None => Arc::new(HostMemory::anonymous(length.padded(PAGE)?)?),
        };
        Ok(Staging { memory, context, _pinned: Box::new(pinned) })
    }

    /// Keeps `staging`, which nothing uses any more, if it is among the largest.
    pub fn give_back(&self, staging: Staging) {
        let mut kept = self.0.lock();
        kept.push(staging);
        kept.sort_by_key(|it| u64::MAX - it.memory.bytes());
        let surplus = if kept.len() > MOST_KEPT { kept.pop() } else { None };
        // Unpinning waits for the GPU, which must not happen under the lock.
        drop(kept);
        drop(surplus);
    }
}
