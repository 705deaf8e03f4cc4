//! An array for a caller's kernels.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nvm_gpu::{
    Result, error,
    storage::{
        Interrupted,
        array::{ArrayId, Lender, sys},
    },
};
use pyo3::prelude::*;
use zerocopy::IntoBytes;

use crate::{call::released, queues::SharedState};

/// Hits, misses, evictions and write-backs.
pub type Counts = (u64, u64, u64, u64);

pub fn as_tuple(counts: sys::nvm_array_counts) -> Counts {
    (counts.hits, counts.misses, counts.evictions, counts.write_backs)
}

/// A range of a drive and its cache, which its queues own.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Array {
    queues: SharedState,
    descriptor: sys::nvm_array,
    /// A later array may get the same id. It changes only under the queues' lock.
    is_open: AtomicBool,
}

impl Array {
    pub fn new(queues: SharedState, descriptor: sys::nvm_array) -> Self {
        Self { queues, descriptor, is_open: AtomicBool::new(true) }
    }

    pub fn id(&self) -> Result<ArrayId> {
        let id = self.is_open.load(Relaxed).then(|| ArrayId::of(&self.descriptor));
        id.ok_or_else(|| error!(Usage, "the array is closed"))
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Lender, Interrupted<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        released(py, |interrupted| work(&mut self.queues.get()?.lock().launcher, interrupted))
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn size(&self) -> u64 {
        self.descriptor.bytes
    }

    /// The bytes of an `nvm::Array`.
    fn descriptor(&self) -> &[u8] {
        self.descriptor.as_bytes()
    }

    fn counts(&self, py: Python<'_>) -> PyResult<Counts> {
        self.with(py, |lender, _| lender.counts(self.id()?).map(as_tuple))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |lender, interrupted| lender.flush(self.id()?, interrupted))
    }

    /// Ctrl-C does not end it, since that would lose writes.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |lender, _| {
            let Ok(id) = self.id() else { return Ok(()) };
            lender.require_no_launch("close")?;
            self.is_open.store(false, Relaxed);
            lender.close(id, &mut || false)
        })
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        let (Ok(id), Ok(queues)) = (self.id(), self.queues.get()) else { return };
        let abandon = || queues.lock().launcher.abandon(id);
        // Inside a signal handler this is refused, and the queues close the array when they go. With
        // no interpreter left, nobody who holds the lock waits for the GIL.
        let work = |py: Python<'_>| {
            released(py, |_| {
                abandon();
                Ok(())
            })
            .is_ok()
        };
        if Python::try_attach(work).is_none() {
            abandon();
        }
    }
}
