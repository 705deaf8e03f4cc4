//! Rows on a drive, gathered into a caller's arrays.

use nvm_gpu::{
    Stats, TableOptions,
    raw::{Gpu, Indices, Output, Stream},
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    call::{self, Counts, InfoFields, Owned, exception, released, usage},
    drive::Drive,
    tensor::Tensor,
};

/// A table.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Table(
    Owned<nvm_gpu::Table>,
    /// The GPU of its last dense gather. Finding that again would take a part of a small one's time.
    Mutex<Option<Gpu>>,
);

#[pymethods]
impl Table {
    #[new]
    fn new(
        py: Python<'_>,
        drive: &Drive,
        offset: u64,
        row_size: u64,
        rows: u64,
        cache: Option<u64>,
        header: Option<(u64, u64)>,
    ) -> PyResult<Self> {
        let mut options = TableOptions::new(row_size);
        if let Some(bytes) = cache {
            options.cache(bytes);
        }
        header.map(|(start, end)| options.header(start..end));
        Ok(Self(
            released(py, || options.offset(offset).rows(rows).open(&drive.0))?.into(),
            Mutex::default(),
        ))
    }

    /// Raises if it or its drive is closed, or is a parent process's.
    fn ensure_open(&self) -> PyResult<()> {
        self.0.ensure_open().map_err(exception)
    }

    fn gather(
        &self,
        py: Python<'_>,
        indices: &Tensor,
        out: &Tensor,
        stream: usize,
        check: bool,
        padding: Option<i64>,
    ) -> PyResult<()> {
        released(py, || {
            let list = indices.as_indices(padding)?;
            let (places, place_bytes, stride) = out.as_rows(indices.rank(), "the output")?;
            if (places, place_bytes, out.device) != (list.count, self.0.row_size(), indices.device)
            {
                return Err(usage("the output does not suit the indices and the table"));
            }
            let output = out
                .output(stream)?
                .stride(stride)
                .owned_by([indices.memory.clone(), out.memory.clone()]);
            // SAFETY: the output has a row's place for each index, and both are on one device. The
            // package's own code passes a stream that the array's library has just named.
            unsafe { self.0.gather_raw(list, output, check) }
        })
    }

    /// The same for contiguous arrays on one GPU, by their addresses. `owner` keeps them allocated.
    fn gather_dense(
        &self,
        py: Python<'_>,
        indices: (u64, u64, u32, Option<i64>),
        out: (u32, usize, u64),
        check: bool,
        owner: Py<PyAny>,
    ) -> PyResult<()> {
        let ((address, count, bytes, padding), (device, stream, out)) = (indices, out);
        let list = Indices { address, count, stride: bytes.into(), bytes, signed: true, padding };
        released(py, || {
            // A forked child must not get as far as CUDA.
            self.0.ensure_open()?;
            let known = self.1.lock().clone().filter(|gpu| gpu.index() == Some(device));
            let gpu = match known {
                Some(gpu) => gpu,
                None => self
                    .1
                    .lock()
                    .insert(call::gpu(Some(device))?.expect("an index names a GPU"))
                    .clone(),
            };
            let output = Output::device(gpu, Stream(stream), out).owned_by(owner);
            // SAFETY: the package's own code passes PyTorch's current stream, and two of its tensors
            // whose shapes it has checked.
            unsafe { self.0.gather_raw(list, output, check) }
        })
    }

    fn stats(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
        let Stats { gpu_cache, page_cache, drive, pinned, .. } = released(py, || self.0.stats())?;
        Ok((gpu_cache, page_cache, drive, pinned))
    }

    fn warm(&self, py: Python<'_>, device: Option<u32>) -> PyResult<()> {
        // A forked child must not get as far as CUDA.
        released(py, || {
            self.0.ensure_open().and_then(|()| self.0.warm(call::gpu(device)?.as_ref()))
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.check())
    }

    fn cache_counts(&self, py: Python<'_>) -> PyResult<Counts> {
        released(py, || self.0.cache_counts().map(call::counts))
    }

    fn info(&self, py: Python<'_>) -> PyResult<InfoFields> {
        released(py, || self.0.info().map(call::info))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || call::unless_forked(self.0.close()))
    }
}
