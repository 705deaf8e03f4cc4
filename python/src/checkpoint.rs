//! Loading and saving many arrays at once. The package's own code names them by their addresses.

use std::{collections::BTreeMap, ffi::OsStr, path::PathBuf};

use nvm_gpu::{
    Error, ErrorKind, OpenOptions, Result,
    raw::{self, Output, Stream, Strided},
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    call::{self, Owned, exception, released, unless_forked, usage},
    drive::Drive,
    libraries::asking,
};

/// A GPU's index, or none for the host, and a stream there.
type Place = (Option<u32>, usize);

fn memory((device, stream): Place, address: u64) -> Result<Output> {
    Ok(call::gpu(device)?
        .map_or(Output::host(address), |it| Output::device(it, Stream(stream), address)))
}

/// A tensor's dtype, shape and strides; its offset on the checkpoint's drive; its file, and its offset there.
type Tensor<'a> = (&'a str, &'a [u64], Option<&'a [u64]>, u64, &'a OsStr, u64);

/// The tensors of a file, a model or a drive.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Checkpoint {
    open: Owned<nvm_gpu::Checkpoint>,
    owns_drive: bool,
}

#[derive(FromPyObject)]
enum Location {
    Drive(Py<Drive>),
    Path(PathBuf),
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(
        py: Python<'_>,
        location: Location,
        variant: Option<&str>,
        describe: Py<PyAny>,
    ) -> PyResult<Self> {
        let open = asking(py, describe, |ask| match &location {
            Location::Drive(_) if variant.is_some() => Err(usage("a drive has no variants")),
            Location::Drive(drive) => nvm_gpu::Checkpoint::on_asking(&drive.get().0, ask),
            Location::Path(path) => OpenOptions::new().pin(0).checkpoint_asking(path, variant, ask),
        })?;
        Ok(Self { open: open.into(), owns_drive: matches!(location, Location::Path(_)) })
    }

    fn open_in_child(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self { open: released(py, || self.open.open_in_child())?.into(), owns_drive: true })
    }

    fn names(&self) -> Vec<&str> {
        self.open.names().collect()
    }

    fn tensor(&self, name: &str) -> PyResult<Tensor<'_>> {
        let tensor = self.open.tensor(name).map_err(exception)?;
        let (strides, address) = (tensor.strides.as_deref(), self.open.offset_of(tensor));
        Ok((
            tensor.dtype.name(),
            &tensor.shape,
            strides,
            address,
            tensor.file.as_os_str(),
            tensor.offset,
        ))
    }

    fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.open.metadata()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || {
            if self.owns_drive { unless_forked(self.open.drive().close()) } else { Ok(()) }
        })
    }
}

#[derive(FromPyObject)]
pub enum Loaded {
    Checkpoint(Py<Checkpoint>),
    Drive(Py<Drive>),
}

/// An array's offset, the size of an item, the count and the stride of each dimension, and its address.
type Array = (u64, u64, Vec<(u64, i64)>, u64);

/// Fills `arrays`. `owner` keeps them allocated.
#[pyfunction]
pub fn load(
    py: Python<'_>,
    origin: Loaded,
    arrays: Vec<Array>,
    place: Place,
    owner: Py<PyAny>,
    progress: Option<Py<PyAny>>,
) -> PyResult<()> {
    let strided =
        |(offset, item_size, dimensions, place)| Strided { offset, item_size, dimensions, place };
    let (arrays, mut raised) = (Vec::from_iter(arrays.into_iter().map(strided)), None);
    let loaded = released(py, || {
        let report = |done, total| {
            let call =
                |progress: &Py<PyAny>| Python::attach(|py| progress.call1(py, (done, total)).err());
            raised = progress.as_ref().and_then(call);
            raised.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Aborted, "interrupted")))
        };
        // A forked child must not get as far as CUDA.
        let out = |drive: &nvm_gpu::Drive| {
            drive.ensure_open().and_then(|()| Ok(memory(place, 0)?.owned_by(owner)))
        };
        // SAFETY: the package's own code passes the places of arrays that it has checked, and their
        // library's current stream.
        unsafe {
            match &origin {
                Loaded::Drive(it) => {
                    it.get().0.load_strided_raw(&arrays, out(&it.get().0)?, report)
                }
                Loaded::Checkpoint(it) => {
                    it.get().open.load_raw(&arrays, out(it.get().open.drive())?, report)
                }
            }
        }
    });
    raised.map_or(loaded, Err)
}

/// A file that is written in order, and takes its name as it is committed.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct NewFile(Owned<Mutex<Option<raw::NewFile>>>);

impl NewFile {
    fn with(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut raw::NewFile) -> Result<()> + Send,
    ) -> PyResult<()> {
        released(py, || {
            self.0.lock().as_mut().map_or_else(|| Err(usage("the save has ended")), call)
        })
    }
}

#[pymethods]
impl NewFile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self(Mutex::new(Some(released(py, || OpenOptions::new().new_file(&path))?)).into()))
    }

    fn write(&self, py: Python<'_>, data: &[u8]) -> PyResult<()> {
        self.with(py, |file| file.write(data))
    }

    fn write_array(&self, py: Python<'_>, address: u64, bytes: u64, place: Place) -> PyResult<()> {
        // SAFETY: the package's own code passes a contiguous array, and its library's current stream.
        self.with(py, |file| unsafe { file.write_raw(&memory(place, address)?, bytes) })
    }

    /// Gives the file its name if it `is_whole`, and otherwise removes it.
    fn end(&self, py: Python<'_>, is_whole: bool) -> PyResult<()> {
        released(py, || {
            self.0.lock().take().filter(|_| is_whole).map_or(Ok(()), raw::NewFile::commit)
        })
    }
}
