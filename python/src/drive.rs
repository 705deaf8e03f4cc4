//! An open drive, and its reads and writes of a caller's arrays.

use std::{ffi::OsString, path::PathBuf};

use nvm_gpu::{FilePart, raw::Ranges};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    call::{self, InfoFields, Owned, exception, released, usage},
    options::Options,
    tensor::Tensor,
};

/// A start and an end.
type Extent = (u64, u64);

/// The bytes of a file that Python has parsed.
#[derive(FromPyObject)]
pub struct Header {
    pub start: u64,
    pub end: u64,
    pub sha256: [u8; 32],
}

/// A drive. Calls that are under way when it is closed keep it open until they end.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Drive(pub Owned<nvm_gpu::Drive>);

#[pymethods]
impl Drive {
    #[new]
    fn new(py: Python<'_>, names: Vec<OsString>, options: &Options) -> PyResult<Self> {
        Ok(Self(released(py, || options.0.open_stripe(&names))?.into()))
    }

    #[staticmethod]
    fn create(py: Python<'_>, path: PathBuf, size: u64, options: &Options) -> PyResult<Self> {
        Ok(Self(released(py, || options.0.create(path, size))?.into()))
    }

    /// Each part is a path, its bytes and its header.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        parts: Vec<(PathBuf, Extent, Option<Header>)>,
        options: &Options,
    ) -> PyResult<(Self, Vec<u64>)> {
        let parts = parts.into_iter().map(|(path, (start, end), header)| {
            let part = FilePart::new(path, start..end);
            match header {
                Some(header) => part.hashed_header(header.start..header.end, header.sha256),
                None => part,
            }
        });
        let (drive, offsets) = released(py, || options.0.join(&parts.collect::<Vec<_>>()))?;
        Ok((Self(drive.into()), offsets))
    }

    #[staticmethod]
    fn concat(py: Python<'_>, paths: Vec<PathBuf>, options: &Options) -> PyResult<Self> {
        Ok(Self(released(py, || options.0.concat(&paths))?.into()))
    }

    #[getter]
    fn starts(&self) -> Vec<u64> {
        self.0.starts().into()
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

    fn open_in_child(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(released(py, || self.0.open_in_child())?.into()))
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

    fn write_from(
        &self,
        py: Python<'_>,
        data: &Tensor,
        offset: u64,
        stream: usize,
    ) -> PyResult<()> {
        released(py, || {
            let (_, bytes, _) = data.as_rows(0, "the data")?;
            // SAFETY: the input is those bytes, and the package's own code passes a stream that the
            // array's library has just named.
            unsafe {
                self.0.write_raw(data.input(stream)?.owned_by(data.memory.clone()), bytes, offset)
            }
        })
    }

    /// Reads or writes the ranges that `lists` give: offsets, lengths, and perhaps places.
    fn move_ranges(
        &self,
        py: Python<'_>,
        lists: Vec<Py<Tensor>>,
        array: &Tensor,
        stream: usize,
        writes: bool,
        check: bool,
    ) -> PyResult<()> {
        released(py, || {
            let lists: Vec<&Tensor> = lists.iter().map(Py::get).collect();
            if lists.len() < 2 || lists.iter().any(|list| list.device != array.device) {
                return Err(usage("the offsets and lengths do not suit the array"));
            }
            let ranges = Ranges {
                offsets: lists[0].as_indices(None)?,
                lengths: lists[1].as_indices(None)?,
                places: lists.get(2).map(|places| places.as_indices(None)).transpose()?,
                capacity: array.as_rows(0, if writes { "the data" } else { "the output" })?.1,
            };
            let owner: Vec<_> = lists.iter().chain([&array]).map(|it| it.memory.clone()).collect();
            // SAFETY: the array has that capacity, and all are on one device. The package's own code
            // passes a stream that the array's library has just named.
            unsafe {
                match writes {
                    true => {
                        self.0.write_ranges_raw(ranges, array.input(stream)?.owned_by(owner), check)
                    }
                    false => {
                        self.0.read_ranges_raw(ranges, array.output(stream)?.owned_by(owner), check)
                    }
                }
            }
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.check())
    }

    fn resize(&self, py: Python<'_>, size: u64) -> PyResult<()> {
        released(py, || self.0.resize(size))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.flush())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || call::unless_forked(self.0.close()))
    }
}
