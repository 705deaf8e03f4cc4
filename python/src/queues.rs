//! Lending a drive to a caller's kernels.

use std::sync::Arc;

use nvm_gpu::{
    dma::Length,
    error,
    gpu::{self, StreamHandle, sys},
    storage::{
        ProcessBound,
        array::{ArrayShape, Lender},
    },
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use zerocopy::IntoBytes;

use crate::{
    array::Array,
    call::{exception, released},
    dlpack,
};

type Memory = Arc<ProcessBound<gpu::Buffer>>;

/// Arrays keep their queues, which they need for their last flush.
pub type SharedState = Arc<ProcessBound<Mutex<State>>>;

pub struct State {
    pub launcher: Lender,
    /// The stream of the launch that has begun, and its buffers.
    launch: Option<(StreamHandle, Vec<Memory>)>,
}

/// Queues for a caller's kernels.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Queues {
    state: SharedState,
    #[pyo3(get)]
    path: String,
    /// The index of the GPU, which the host build lacks.
    #[pyo3(get)]
    device: Option<u32>,
}

impl Queues {
    pub fn new(launcher: Lender) -> Self {
        let queues = launcher.queues();
        let (path, device) = (queues.path().to_string(), queues.device().info().index);
        Self {
            state: Arc::new(ProcessBound::new(Mutex::new(State { launcher, launch: None }))),
            path,
            device,
        }
    }
}

#[pymethods]
impl Queues {
    fn buffer(&self, py: Python<'_>, bytes: u64) -> PyResult<Buffer> {
        let buffer =
            released(py, |_| self.state.get()?.lock().launcher.queues().buffer(Length(bytes)))?;
        let descriptor = buffer.descriptor();
        Ok(Buffer { memory: Arc::new(ProcessBound::new(buffer)), descriptor, device: self.device })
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
        let shape = ArrayShape { offset, bytes, cache_bytes, line_bytes, writable };
        let descriptor = released(py, |_| self.state.get()?.lock().launcher.create_array(&shape))?;
        Ok(Array::new(self.state.clone(), descriptor))
    }

    /// Returns the bytes of an `nvm::Drive`. The buffers live until `end`.
    fn begin(
        &self,
        py: Python<'_>,
        stream: usize,
        buffers: Vec<PyRef<'_, Buffer>>,
        arrays: Vec<Py<Array>>,
    ) -> PyResult<Vec<u8>> {
        let buffers = buffers.iter().map(|buffer| buffer.memory.clone()).collect();
        released(py, |_| {
            let (mut state, stream) = (self.state.get()?.lock(), StreamHandle(stream));
            if state.launch.is_some() {
                return Err(error!(Usage, "these queues are in a launch already")
                    .with_help("kernels on two streams at once need two sets of queues"));
            }
            arrays.iter().try_for_each(|array| state.launcher.require_array(array.get().id()?))?;
            // SAFETY: the package's own code passes a stream, and keeps it until `end`.
            let drive = unsafe { state.launcher.begin(stream) }?;
            state.launch = Some((stream, buffers));
            Ok(drive.as_bytes().to_vec())
        })
    }

    fn end(&self, py: Python<'_>) -> PyResult<()> {
        released(py, |interrupted| {
            let mut state = self.state.get()?.lock();
            let Some((stream, _buffers)) = state.launch.take() else { return Ok(()) };
            // SAFETY: it is the stream that `begin` was given.
            unsafe { state.launcher.end(stream, interrupted) }
        })
    }
}

/// GPU memory that requests may name. It lives while a launch or another library's array uses it.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Buffer {
    memory: Memory,
    descriptor: sys::nvm_buffer,
    #[pyo3(get)]
    device: Option<u32>,
}

#[pymethods]
impl Buffer {
    #[getter]
    fn size(&self) -> u64 {
        self.descriptor.bytes
    }

    /// The bytes of an `nvm::Buffer`.
    fn descriptor(&self) -> &[u8] {
        self.descriptor.as_bytes()
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.memory.get().map_err(exception)?;
        let sys::nvm_buffer { data, bytes, .. } = self.descriptor;
        dlpack::export(py, data, bytes, self.device, Box::new(self.memory.clone()))
    }
}
