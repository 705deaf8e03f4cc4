//! Rows on a drive, gathered into a caller's arrays.

use nvm_gpu::{
    Result, Stats, TableOptions,
    raw::{Gpu, Indices, Output, Stream},
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    call::{self, Counts, InfoFields, Owned, exception, released, usage},
    dlpack,
    drive::{Drive, Header},
    options::Options,
    tensor::Tensor,
};

/// A table.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Table(
    Owned<nvm_gpu::Table>,
    /// The GPU of its last dense gather. Finding that again would take a part of a small one's time.
    Mutex<Option<Gpu>>,
);

impl Table {
    fn open(
        py: Python<'_>,
        drive: &Drive,
        mut options: TableOptions,
        cache: Option<u64>,
        header: Option<Header>,
    ) -> PyResult<Self> {
        if let Some(bytes) = cache {
            options.cache(bytes);
        }
        if let Some(Header { start, end, sha256 }) = header {
            options.header(start..end).header_sha256(sha256);
        }
        Ok(Self(released(py, || options.open(&drive.0))?.into(), Mutex::default()))
    }

    /// Checks that `rows`, which an error calls `what`, has a place for the row of each index. Returns the
    /// bytes from each place to the next.
    fn stride_of(&self, rows: &Tensor, what: &str, indices: &Tensor, count: u64) -> Result<u64> {
        let (places, place_bytes, stride) = rows.as_rows(indices.rank(), what)?;
        if (places, place_bytes, rows.device) != (count, self.0.row_size(), indices.device) {
            return Err(usage("the rows do not suit the indices and the table"));
        }
        Ok(stride)
    }
}

#[pymethods]
impl Table {
    /// Each shard is an offset and a number of rows.
    #[new]
    fn new(
        py: Python<'_>,
        drive: &Drive,
        row_size: u64,
        shards: Vec<(u64, u64)>,
        cache: Option<u64>,
        header: Option<Header>,
    ) -> PyResult<Self> {
        let mut options = TableOptions::new(row_size);
        for (offset, rows) in shards {
            options.shard(offset, rows);
        }
        Self::open(py, drive, options, cache, header)
    }

    /// `tensors` has the sizes of each one's parts, and `rows` the offsets of each one's.
    #[staticmethod]
    fn stack(
        py: Python<'_>,
        drive: &Drive,
        tensors: Vec<Vec<u64>>,
        rows: Vec<Vec<u64>>,
        cache: u64,
        header: Option<Header>,
    ) -> PyResult<Self> {
        let mut options = TableOptions::stack(&Vec::from_iter(tensors.iter().map(Vec::as_slice)));
        for offsets in &rows {
            options.stacked_row(offsets);
        }
        Self::open(py, drive, options, Some(cache), header)
    }

    /// The number of slots on a GPU, or else in the host, and a DLPack capsule of each tensor's bytes.
    fn slots<'py>(
        &self,
        py: Python<'py>,
        device: Option<u32>,
    ) -> PyResult<(u64, Vec<Bound<'py, PyAny>>)> {
        // A forked child must not get as far as CUDA.
        let slots = released(py, || {
            self.0.ensure_open().and_then(|()| self.0.slots_raw(call::gpu(device)?.as_ref()))
        })?;
        let arrays = slots.addresses().into_iter().zip(slots.lengths());
        let export = |(at, bytes)| dlpack::export(py, at, bytes, device, Box::new(slots.clone()));
        Ok((slots.count(), arrays.map(export).collect::<PyResult<_>>()?))
    }

    /// `owner` keeps both arrays and the stream, unless their library sees to that.
    fn acquire(
        &self,
        py: Python<'_>,
        arrays: (PyRef<'_, Tensor>, PyRef<'_, Tensor>),
        stream: usize,
        check: bool,
        padding: Option<i64>,
        owner: Py<PyAny>,
    ) -> PyResult<()> {
        let (indices, slots) = (&*arrays.0, &*arrays.1);
        released(py, || {
            let list = indices.as_indices(padding)?;
            if (slots.as_rows(0, "the output")?.1, slots.device) != (8 * list.count, indices.device)
            {
                return Err(usage("the output does not suit the indices"));
            }
            // SAFETY: the output has 64 bits for each index, on their device. The package's own code passes
            // a stream that the arrays' library has just named.
            unsafe { self.0.acquire_raw(list, slots.output(stream)?.owned_by(owner), check) }
        })
    }

    /// `owner` keeps the indices, unless the caller does.
    fn prefetch(
        &self,
        py: Python<'_>,
        indices: &Tensor,
        stream: usize,
        padding: Option<i64>,
        owner: Py<PyAny>,
    ) -> PyResult<()> {
        released(py, || {
            let (list, place) = (indices.as_indices(padding)?, indices.input(stream)?);
            // SAFETY: the package's own code passes a stream that the array's library has just named.
            unsafe { self.0.prefetch_raw(list, place.owned_by(owner)) }
        })
    }

    /// Raises if it or its drive is closed, or is a parent process's.
    fn ensure_open(&self) -> PyResult<()> {
        self.0.ensure_open().map_err(exception)
    }

    fn gather(
        &self,
        py: Python<'_>,
        indices: &Tensor,
        rows: &Tensor,
        stream: usize,
        check: bool,
        padding: Option<i64>,
    ) -> PyResult<()> {
        released(py, || {
            let list = indices.as_indices(padding)?;
            let stride = self.stride_of(rows, "the output", indices, list.count)?;
            let owner = [indices.memory.clone(), rows.memory.clone()];
            // SAFETY: the array has a row's place for each index, and both are on one device. The
            // package's own code passes a stream that the array's library has just named.
            unsafe {
                self.0.gather_raw(list, rows.output(stream)?.stride(stride).owned_by(owner), check)
            }
        })
    }

    fn scatter(
        &self,
        py: Python<'_>,
        indices: &Tensor,
        rows: &Tensor,
        stream: usize,
        check: bool,
        padding: Option<i64>,
    ) -> PyResult<()> {
        released(py, || {
            let list = indices.as_indices(padding)?;
            let stride = self.stride_of(rows, "the rows", indices, list.count)?;
            let owner = [indices.memory.clone(), rows.memory.clone()];
            // SAFETY: the array has a row's place for each index, and both are on one device. The
            // package's own code passes a stream that the array's library has just named.
            unsafe {
                self.0.scatter_raw(list, rows.input(stream)?.stride(stride).owned_by(owner), check)
            }
        })
    }

    /// Fills `rows`, in host memory, with the rows from `first` on.
    fn slice(&self, py: Python<'_>, first: u64, count: u64, rows: &Tensor) -> PyResult<()> {
        released(py, || {
            let (address, bytes) = rows.host_bytes()?;
            // SAFETY: those bytes are the array's.
            unsafe { self.0.slice_raw(first..first.saturating_add(count), address, bytes) }
        })
    }

    /// One drive of the files of `tables`, and the offset there of each of their shards that has rows.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        tables: Vec<Py<Self>>,
        options: &Options,
    ) -> PyResult<(Drive, Vec<u64>)> {
        released(py, || {
            let parts = tables.iter().map(|table| table.get().0.parts());
            let (drive, offsets) = options.0.join(&parts.collect::<Result<Vec<_>>>()?.concat())?;
            Ok((Drive(drive.into()), offsets))
        })
    }

    /// Gathers with contiguous arrays on one GPU, by their addresses. `owner` keeps them allocated.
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
            let known = self.1.lock().clone().filter(|gpu| gpu.index() == Some(device));
            let gpu = match known {
                Some(gpu) => gpu,
                None => {
                    // A forked child must not get as far as CUDA.
                    self.0.ensure_open()?;
                    let gpu = call::gpu(Some(device))?.expect("an index names a GPU");
                    self.1.lock().insert(gpu).clone()
                }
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

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.flush())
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
