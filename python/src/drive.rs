//! An open drive, and its reads into a caller's arrays.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsString,
    sync::Arc,
    time::Duration,
};

use nvm_gpu::{
    Result,
    dma::Guard,
    error,
    gpu::{Device, Path, StreamHandle, cuda::CudaDevice},
    storage::{self, Handle, HandleOptions, Load, ProcessBound, RowCache, Rows, Selection, Target},
};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    array::{Counts, as_tuple},
    call::{exception, released},
    queues::Queues,
    tensor::Tensor,
};

struct Open {
    handle: Handle,
    gpus: Mutex<BTreeMap<u32, Arc<dyn Device>>>,
    stand_in: Option<Arc<dyn Device>>,
}

impl Open {
    fn gpu(&self, index: u32) -> Result<Arc<dyn Device>> {
        Ok(match self.gpus.lock().entry(index) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(CudaDevice::open(index)?).clone(),
        })
    }
}

/// A drive. Calls that are under way when it is closed keep it open until they end.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Drive {
    open: ProcessBound<Mutex<Option<Arc<Open>>>>,
    #[pyo3(get)]
    size: u64,
    #[pyo3(get)]
    block_size: u64,
    /// For each name that holds a path, and so depends on the working directory, what precedes that.
    #[pyo3(get)]
    path_prefixes: Vec<Option<&'static str>>,
}

impl Drive {
    /// Its lock is held only for a moment, and never while the GIL is awaited.
    fn get(&self) -> Result<Arc<Open>> {
        self.open.get()?.lock().clone().ok_or_else(|| error!(Usage, "the drive is closed"))
    }

    /// # Safety
    /// All that `selection` names must be memory on `device` that `memory` keeps.
    unsafe fn run(
        &self,
        py: Python<'_>,
        selection: &Selection,
        memory: Guard,
        (device, stream): (Option<u32>, usize),
        check: bool,
    ) -> PyResult<()> {
        released(py, |interrupted| {
            let open = self.get()?;
            let gpu = device.map(|index| open.gpu(index)).transpose()?;
            // SAFETY: the caller's promise. The package's own code passes a stream that the array's
            // library has just named, and `gpus` has one device for each index.
            unsafe {
                let Some(gpu) = gpu.as_ref().or(open.stand_in.as_ref()) else {
                    return open.handle.gather_on_cpu(selection, interrupted);
                };
                let check = if check { Some(interrupted) } else { None };
                open.handle.gather_on_gpu(gpu, StreamHandle(stream), selection, memory, check)
            }
        })
    }
}

#[pymethods]
impl Drive {
    #[new]
    fn new(
        py: Python<'_>,
        names: Vec<OsString>,
        writable: bool,
        namespace: u32,
        timeout: f64,
    ) -> PyResult<Self> {
        // What is no duration becomes zero, which is refused with the range that is allowed.
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
        released(py, |_| {
            let handle = Handle::open_all(&names, &HandleOptions { writable, namespace, timeout })?;
            let (size, block_size) = (handle.bytes(), handle.block_bytes());
            let prefix = |target: &Target| match target {
                Target::Path(_) | Target::Node(_) => Some(""),
                Target::Manifest(_) => Some("stripe:"),
                _ => None,
            };
            let path_prefixes = Target::parse_all(&names)?.members().iter().map(prefix).collect();
            let open = Open { handle, gpus: Mutex::default(), stand_in: storage::stand_in() };
            let open = ProcessBound::new(Mutex::new(Some(Arc::new(open))));
            Ok(Self { open, size, block_size, path_prefixes })
        })
    }

    /// Raises if it is closed, or is a parent process's.
    fn require_open(&self) -> PyResult<()> {
        self.get().map(drop).map_err(exception)
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, size, |data| released(py, |_| self.get()?.handle.read(offset, data)))
    }

    fn read_into(&self, py: Python<'_>, out: &Tensor, offset: u64, stream: usize) -> PyResult<()> {
        let (_, bytes, _) = out.as_rows(0).map_err(exception)?;
        let selection = Selection::range(offset, bytes, out.address);
        // SAFETY: the output is those bytes.
        unsafe {
            self.run(py, &selection, Box::new(out.memory.clone()), (out.device, stream), true)
        }
    }

    fn gather(
        &self,
        py: Python<'_>,
        table: (u64, u64, u64, Option<(u64, u64)>),
        indices: &Tensor,
        out: &Tensor,
        stream: usize,
        check: bool,
    ) -> PyResult<()> {
        let select = || {
            let ((offset, row_bytes, count, cache), list) = (table, indices.as_indices()?);
            let (places, place_bytes, out_stride) = out.as_rows(indices.rank())?;
            if (places, place_bytes, out.device) != (list.count, row_bytes, indices.device) {
                return Err(error!(Usage, "the output does not suit the indices and the table"));
            }
            let rows = Rows { offset, row_bytes, count };
            let cache = cache.map(|(id, bytes)| RowCache { id, bytes });
            Ok(Selection { rows, indices: Some(list), out: out.address, out_stride, cache })
        };
        let selection = select().map_err(exception)?;
        let memory = Box::new([indices.memory.clone(), out.memory.clone()]);
        // SAFETY: the output has a row's place for each index, and both are on one device.
        unsafe { self.run(py, &selection, memory, (out.device, stream), check) }
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        released(py, |interrupted| self.get()?.handle.check(interrupted))
    }

    /// Raises unless the table can have a cache of this size.
    fn check_cache(&self, table: (u64, u64, u64), bytes: u64) -> PyResult<()> {
        let (offset, row_bytes, count) = table;
        let rows = Rows { offset, row_bytes, count };
        self.get().and_then(|open| open.handle.check_cache(&rows, bytes)).map_err(exception)
    }

    fn cache_counts(&self, py: Python<'_>, id: u64) -> PyResult<Vec<Counts>> {
        released(py, |_| {
            Ok(self.get()?.handle.cache_counts(id)?.into_iter().map(as_tuple).collect())
        })
    }

    /// A closed drive has no caches left, and a forked child has none of its own.
    fn free_cache(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        released(py, |interrupted| {
            self.get().map_or(Ok(()), |open| open.handle.free_cache(id, interrupted))
        })
    }

    fn queues(
        &self,
        py: Python<'_>,
        device: u32,
        direct: Option<bool>,
        requests: u32,
        request_bytes: u64,
    ) -> PyResult<Queues> {
        let path = direct.map(|direct| if direct { Path::Direct } else { Path::Staged });
        released(py, |_| {
            let open = self.get()?;
            let device = open.stand_in.clone().map_or_else(|| open.gpu(device), Ok)?;
            let load = Load { path, requests: requests.into(), request_bytes };
            Ok(Queues::new(open.handle.launcher(&device, &load)?))
        })
    }

    /// Raises what an unchecked gather or the last flush met. A forked child has nothing to close.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, |interrupted| {
            let Some(open) = self.open.get().ok().and_then(|open| open.lock().take()) else {
                return Ok(());
            };
            open.handle.check(interrupted).and(open.handle.flush_if_writable())
        })
    }
}
