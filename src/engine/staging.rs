//! Host memory through which loads pass, kept from one load to the next.

use std::{
    process,
    sync::{Arc, Weak},
};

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

/// The staging memory that no load is using.
pub struct StagingPool {
    kept: Mutex<Vec<Staging>>,
    process: u32,
}

impl StagingPool {
    /// The pool of all this process's drives that have loaded anything. It goes with the last of them.
    pub fn shared() -> Arc<Self> {
        static POOL: Mutex<Weak<StagingPool>> = Mutex::new(Weak::new());
        let new = || Arc::new(Self { kept: Mutex::default(), process: process::id() });
        // A forked child may have inherited the lock, so nobody waits for it. A drive that finds it taken has a
        // pool of its own.
        let Some(mut known) = POOL.try_lock() else { return new() };
        let pool = known.upgrade().filter(|pool| pool.process == process::id()).unwrap_or_else(new);
        *known = Arc::downgrade(&pool);
        pool
    }

    /// At least `length` bytes for `device`.
    pub fn take(&self, device: Option<&Arc<dyn Device>>, length: Length) -> Result<Staging> {
        let context = device.map(|device| device.info().context);
        let fits = |kept: &mut Staging| kept.context == context && kept.memory.bytes() >= length.0;
        if let Some(kept) = self.kept.lock().extract_if(.., fits).next() {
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
        let mut kept = self.kept.lock();
        kept.push(staging);
        kept.sort_by_key(|it| u64::MAX - it.memory.bytes());
        let surplus = if kept.len() > MOST_KEPT { kept.pop() } else { None };
        // Unpinning waits for the GPU, which must not happen under the lock.
        drop(kept);
        drop(surplus);
    }
}
