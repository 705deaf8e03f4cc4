//! Queues, buffers and arrays for a caller's kernels.

use std::sync::Arc;

use nvm_gpu::{ArrayOptions, QueueOptions, Result, raw::Stream};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    call::{self, Counts, InfoFields, Owned, exception, released, usage},
    dlpack,
    drive::Drive,
};

/// Queues for a caller's kernels.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Queues {
    queues: Owned<nvm_gpu::Queues<()>>,
    /// The index of the GPU, which the CPU simulator lacks.
    #[pyo3(get)]
    device: Option<u32>,
}

#[pymethods]
impl Queues {
    #[new]
    fn new(
        py: Python<'_>,
        drive: &Drive,
        device: u32,
        direct: Option<bool>,
        requests: u32,
        request_size: u64,
    ) -> PyResult<Self> {
        let mut options = QueueOptions::new();
        if let Some(direct) = direct {
            options.path(call::path(direct));
        }
        released(py, || {
            // A forked child must not get as far as CUDA.
            drive.0.ensure_open()?;
            let gpu = call::gpu(Some(device))?.expect("an index names a GPU");
            let queues =
                options.requests(requests).request_size(request_size).create_raw(&drive.0, &gpu)?;
            Ok(Self { queues: queues.into(), device: gpu.index() })
        })
    }

    fn info(&self) -> InfoFields {
        call::info(self.queues.info().clone())
    }

    fn buffer(&self, py: Python<'_>, bytes: usize) -> PyResult<Buffer> {
        let buffer = Arc::new(released(py, || self.queues.buffer(bytes))?.into());
        Ok(Buffer { buffer: Mutex::new(Some(buffer)), size: bytes, device: self.device })
    }

    fn array(
        &self,
        py: Python<'_>,
        cache_bytes: u64,
        offset: u64,
        bytes: Option<u64>,
        line_bytes: Option<u64>,
        writable: bool,
    ) -> PyResult<Array> {
        let mut options = ArrayOptions::new(cache_bytes);
        if let Some(bytes) = bytes {
            options.size(bytes);
        }
        if let Some(bytes) = line_bytes {
            options.line_size(bytes);
        }
        Ok(Array(
            released(py, || self.queues.array(options.offset(offset).write(writable)))?.into(),
        ))
    }

    /// The bytes of an `nvm::Array`.
    fn array_arg(&self, py: Python<'_>, array: &Array) -> PyResult<Vec<u8>> {
        released(py, || Ok(self.queues.array_arg(&array.0)?.as_bytes().into()))
    }

    /// Returns the bytes of an `nvm::Drive`.
    fn begin(&self, py: Python<'_>, streams: Vec<usize>, waits: bool) -> PyResult<Vec<u8>> {
        let streams: Vec<_> = streams.into_iter().map(Stream).collect();
        let begin = if waits { nvm_gpu::Queues::begin } else { nvm_gpu::Queues::begin_async };
        // SAFETY: the package's own code passes streams, and keeps them until `end`.
        released(py, || Ok(unsafe { begin(&self.queues, &streams) }?.as_bytes().into()))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.queues.check())
    }

    fn end(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.queues.end())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || match self.queues.in_launch() {
            Ok(true) => Err(usage("cannot close queues that are in a launch")),
            _ => call::unless_forked(self.queues.close()),
        })
    }
}

type SharedBuffer = Arc<Owned<nvm_gpu::Buffer<()>>>;

/// GPU memory that requests may name. It lives on while another library's array views it.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Buffer {
    buffer: Mutex<Option<SharedBuffer>>,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    device: Option<u32>,
}

impl Buffer {
    fn get(&self) -> Result<SharedBuffer> {
        self.buffer.lock().clone().ok_or_else(|| usage("the buffer is closed"))
    }
}

#[pymethods]
impl Buffer {
    /// The bytes of an `nvm::Buffer`.
    fn arg(&self) -> PyResult<Vec<u8>> {
        Ok(self.get().map_err(exception)?.arg().as_bytes().into())
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let buffer = self.get().map_err(exception)?;
        let address = buffer.address().map_err(exception)?;
        dlpack::export(py, address, buffer.size(), self.device, Box::new(buffer))
    }

    fn close(&self) {
        // It is dropped after the lock has been released.
        let buffer = self.buffer.lock().take();
        drop(buffer);
    }
}

/// A range of a drive and its cache.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Array(Owned<nvm_gpu::Array>);

#[pymethods]
impl Array {
    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn counts(&self, py: Python<'_>) -> PyResult<Counts> {
        released(py, || self.0.counts().map(call::counts))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.clone().flush())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.clone().close())
    }
}
