//! An open drive, and its reads and writes of a caller's arrays.

use std::{ffi::OsString, slice, time::Duration};

use nvm_gpu::{OpenOptions, PageCache};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    call::{self, InfoFields, Owned, exception, released, usage},
    tensor::Tensor,
};

/// A drive. Calls that are under way when it is closed keep it open until they end.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Drive(pub Owned<nvm_gpu::Drive>);

#[pymethods]
impl Drive {
    #[new]
    fn new(
        py: Python<'_>,
        names: Vec<OsString>,
        writable: bool,
        namespace: u32,
        timeout: f64,
        tuning: (Option<usize>, Option<bool>, String, Option<u64>),
    ) -> PyResult<Self> {
        // What is no duration becomes zero, which is refused with the range that is allowed.
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
        let ((threads, direct, page_cache, pin), mut options) = (tuning, OpenOptions::new());
        options.write(writable).namespace(namespace).timeout(timeout).page_cache(
            match &*page_cache {
                "auto" => PageCache::Auto,
                "fill" => PageCache::Fill,
                "bypass" => PageCache::Bypass,
                other => {
                    let text =
                        format!("page_cache must be 'auto', 'fill' or 'bypass', not '{other}'");
                    return Err(exception(usage(text)));
                }
            },
        );
        threads.map(|threads| options.threads(threads));
        direct.map(|direct| options.path(call::path(direct)));
        pin.map(|bytes| options.pin(bytes));
        Ok(Self(released(py, || options.open_stripe(&names))?.into()))
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    #[getter]
    fn block_size(&self) -> u64 {
        self.0.block_size()
    }

    #[getter]
    fn names(&self) -> Vec<OsString> {
        self.0.names().into()
    }

    /// Raises if it is closed, or is a parent process's.
    fn ensure_open(&self) -> PyResult<()> {
        self.0.ensure_open().map_err(exception)
    }

    fn info(&self, py: Python<'_>) -> PyResult<InfoFields> {
        released(py, || self.0.info().map(call::info))
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, size, |data| released(py, || self.0.read_at(data, offset)))
    }

    fn read_into(&self, py: Python<'_>, out: &Tensor, offset: u64, stream: usize) -> PyResult<()> {
        released(py, || {
            let (_, bytes, _) = out.as_rows(0, "the output")?;
            // SAFETY: the output is those bytes, and the package's own code passes a stream that the
            // array's library has just named.
            unsafe {
                self.0.read_raw(out.output(stream)?.owned_by(out.memory.clone()), bytes, offset)
            }
        })
    }

    fn write_from(&self, py: Python<'_>, data: &Tensor, offset: u64) -> PyResult<()> {
        released(py, || {
            if data.device.is_some() {
                return Err(usage("the data is on a GPU").with_help("copy it to the host first"));
            }
            let (_, bytes, _) = data.as_rows(0, "the data")?;
            // SAFETY: the array is those bytes of host memory, and lives as long as `data`.
            let data = (bytes > 0)
                .then(|| unsafe { slice::from_raw_parts(data.address as _, bytes as usize) });
            self.0.write_at(data.unwrap_or_default(), offset)
        })
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.flush())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || call::unless_forked(self.0.close()))
    }
}
