//! Reading headers and making them. An origin is an open drive, a file's bytes, or a path.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf, sync::Arc};

use nvm_gpu::{
    NewTensor, Result, TensorInfo,
    raw::format::{self, Found, Model, Source},
};
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};

use crate::{
    call::{exception, released},
    drive::Drive,
    libraries::{asking, library_name},
};

#[derive(FromPyObject)]
pub enum Origin {
    Drive(Py<Drive>),
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

impl Origin {
    fn source(&self) -> Result<Source<'_>> {
        match self {
            Self::Drive(drive) => drive.get().0.as_source(),
            Self::Bytes(bytes) => Ok(Source::memory("the data", bytes)),
            Self::Path(path) => Source::file(path),
        }
    }
}

/// A tensor's offset, shape and dtype, and its header's start, end and hash.
type Layout = (u64, Vec<u64>, &'static str, (u64, u64, Option<[u8; 32]>));

/// What a file's header says.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Contents(Arc<format::Contents>, PathBuf);

#[pymethods]
impl Contents {
    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    /// With no name, that of the only tensor.
    fn layout(&self, name: Option<&str>) -> PyResult<Layout> {
        let name = name.map_or_else(|| format::choose(&self.1, None, self.0.names()), Ok);
        let tensor = name.and_then(|name| self.0.get(&self.1, name)).map_err(exception)?;
        let TensorInfo { offset, shape, dtype, header, .. } = tensor;
        Ok((
            *offset,
            shape.clone(),
            dtype.name(),
            (header.bytes().start, header.bytes().end, header.sha256()),
        ))
    }
}

#[derive(IntoPyObject)]
pub enum Header {
    Contents(Contents),
    Library(&'static str),
}

/// The size of a regular file.
#[pyfunction]
pub fn file_size(py: Python<'_>, path: PathBuf) -> PyResult<u64> {
    released(py, || Source::file(&path).map(|source| source.size))
}

/// Whether it starts as a file of any format that we know.
#[pyfunction]
pub fn has_header(py: Python<'_>, origin: Origin) -> PyResult<bool> {
    released(py, || format::has_header(&origin.source()?))
}

/// The contents of a file, or of its image from `offset` on; or the module that can read its header; or none.
#[pyfunction]
pub fn read_header(
    py: Python<'_>,
    origin: Origin,
    offset: Option<u64>,
) -> PyResult<Option<Header>> {
    released(py, || {
        let source = origin.source()?;
        let path = source.path.to_path_buf();
        let found = match (&origin, offset) {
            (_, Some(offset)) => format::read_header(&source.image_at(offset)),
            (Origin::Drive(drive), None) => drive.get().0.header(),
            (_, None) => format::read_header(&source),
        };
        Ok(match found? {
            Found::Contents(contents) => Some(Header::Contents(Contents(contents, path))),
            Found::Library(library) => Some(Header::Library(library_name(library))),
            Found::Nothing => None,
        })
    })
}

/// The start and the end of a zip archive's member, unless it is compressed.
type Member = Option<(u64, u64)>;

/// The members of the zip archive in these bytes.
#[pyfunction]
pub fn zip_members(
    py: Python<'_>,
    origin: Origin,
    start: u64,
    end: u64,
) -> PyResult<BTreeMap<String, Member>> {
    released(py, || {
        let mut source = origin.source()?;
        source.size = source.size.min(end);
        let start = start.min(source.size);
        let members = format::zip_members(&source.image_at(start))?.into_iter();
        Ok(members.map(|it| (it.name, it.bytes.map(|bytes| (bytes.start, bytes.end)))).collect())
    })
}

/// The one of `names` that `wanted` means, or the error that `place` lacks it.
#[pyfunction]
pub fn choose(place: PathBuf, wanted: Option<&str>, names: Vec<String>) -> PyResult<String> {
    format::choose(&place, wanted, names.iter().map(String::as_str))
        .map(Into::into)
        .map_err(exception)
}

/// The file that has each tensor, if `path` is a model's folder or index.
#[pyfunction]
pub fn model_files(
    py: Python<'_>,
    path: PathBuf,
    describe: Py<PyAny>,
) -> PyResult<Option<BTreeMap<String, OsString>>> {
    asking(py, describe, |ask| {
        if !format::is_model(&path) {
            return Ok(None);
        }
        let files = Model::find(&path, None)?.files_by_tensor(ask)?;
        Ok(Some(files.into_iter().map(|(name, file)| (name, file.into())).collect()))
    })
}

/// The header of a new `.npy` file.
#[pyfunction]
pub fn npy_header<'py>(
    py: Python<'py>,
    dtype: &str,
    shape: Vec<u64>,
) -> PyResult<Bound<'py, PyBytes>> {
    let header = dtype.parse().and_then(|dtype| format::npy_header(dtype, &shape));
    Ok(PyBytes::new(py, &header.map_err(exception)?))
}

/// The header for tensors of these names, dtypes and shapes, and the order in which they must follow it.
#[pyfunction]
pub fn safetensors_header<'py>(
    py: Python<'py>,
    tensors: Vec<(String, String, Vec<u64>)>,
    metadata: Option<BTreeMap<String, String>>,
) -> PyResult<(Bound<'py, PyBytes>, Vec<usize>)> {
    let (header, order) = released(py, || {
        let tensors = tensors
            .iter()
            .map(|(name, dtype, shape)| Ok(NewTensor { name, dtype: dtype.parse()?, shape }));
        format::safetensors_header(&tensors.collect::<Result<Vec<_>>>()?, metadata.as_ref())
    })?;
    Ok((PyBytes::new(py, &header), order))
}
