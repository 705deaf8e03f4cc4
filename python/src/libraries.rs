//! Having the package ask another library for the contents of a file of its format.

use std::{cell::RefCell, sync::Arc};

use nvm_gpu::{
    Error, ErrorKind, Result, TensorInfo,
    raw::{
        self,
        format::{AskLibrary, Contents, Library, Source},
    },
};
use pyo3::prelude::*;

use crate::{call::released, drive::Header};

/// The module that reads a format's headers.
pub fn library_name(library: Library) -> &'static str {
    match library {
        Library::Torch => "torch",
        Library::Gguf => "gguf",
        Library::Arrow => "pyarrow",
        Library::Hdf5 => "h5py",
    }
}

/// A tensor as the package describes it.
#[derive(FromPyObject)]
enum Described {
    /// Why it cannot be read.
    Refused(String),
    /// Its offset, shape, dtype and strides.
    Plain(u64, Vec<u64>, String, Option<Vec<u64>>),
}

fn contents(source: &Source, header: Header, tensors: Vec<(String, Described)>) -> Contents {
    let header = Arc::new(raw::Header::new(header.start..header.end, Some(header.sha256)));
    let mut contents = Contents::default();
    for (name, described) in tensors {
        let tensor = match described {
            Described::Refused(why) => Err(Error::new(ErrorKind::Invalid, why)),
            Described::Plain(offset, shape, dtype, strides) => dtype.parse().and_then(|dtype| {
                TensorInfo::checked(source, &header, name.clone(), dtype, shape, offset, strides)
            }),
        };
        contents.insert(name, tensor);
    }
    contents
}

/// Runs `work` without the GIL. It may ask for a file's contents, which `describe` gives for a module's name and
/// a path. What that raises is the result.
pub fn asking<T: Send>(
    py: Python<'_>,
    describe: Py<PyAny>,
    work: impl FnOnce(AskLibrary) -> Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = released(py, || {
        let raised = RefCell::new(&mut raised);
        work(&|library, source| {
            let arguments = (library_name(library), source.path.as_os_str());
            match Python::attach(|py| describe.call1(py, arguments)?.extract(py)) {
                Ok((header, tensors)) => Ok(contents(source, header, tensors)),
                Err(exception) => {
                    **raised.borrow_mut() = Some(exception);
                    Err(Error::new(ErrorKind::Aborted, "interrupted"))
                }
            }
        })
    });
    raised.map_or(result, Err)
}
