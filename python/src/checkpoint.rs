//! Loading and saving many arrays at once. The package's own code names them by their addresses.

use std::{path::PathBuf, sync::Arc};

use nvm_gpu::{
    Error, ErrorKind, OpenOptions, Result,
    raw::{Output, Runs, Stream},
};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    call::{self, released},
    drive::Drive,
};

/// A GPU's index, or none for the host, and a stream there.
type Place = (Option<u32>, usize);

fn memory((device, stream): Place, address: u64) -> Result<Output> {
    Ok(call::gpu(device)?
        .map_or(Output::host(address), |it| Output::device(it, Stream(stream), address)))
}

/// Fills `arrays`. Each is the offsets of its runs as 64-bit words, their length, and its address.
/// `owner` keeps them allocated.
#[pyfunction]
pub fn load(
    py: Python<'_>,
    drive: &Drive,
    arrays: Vec<(Bound<'_, PyBytes>, u64, u64)>,
    place: Place,
    owner: Py<PyAny>,
    progress: Option<Py<PyAny>>,
) -> PyResult<()> {
    let words =
        |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    let offsets: Vec<Vec<u64>> =
        arrays.iter().map(|(offsets, ..)| words(offsets.as_bytes())).collect();
    let arrays = arrays.iter().zip(&offsets).map(|(&(_, length, place), offsets)| Runs {
        offsets,
        length,
        place,
    });
    let (arrays, mut raised) = (arrays.collect::<Vec<_>>(), None);
    let loaded = released(py, || {
        let report = |done, total| {
            let call =
                |progress: &Py<PyAny>| Python::attach(|py| progress.call1(py, (done, total)).err());
            raised = progress.as_ref().and_then(call);
            raised.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Aborted, "interrupted")))
        };
        // A forked child must not get as far as CUDA.
        drive.0.ensure_open()?;
        // SAFETY: the package's own code passes the places of arrays that it has checked, and their
        // library's current stream.
        unsafe { drive.0.load_raw(&arrays, memory(place, 0)?.owned_by(owner), report) }
    });
    raised.map_or(loaded, Err)
}

/// Replaces a file with `header` and then `arrays`, each an address, a length and a place. `owner`
/// keeps them allocated.
#[pyfunction]
pub fn save(
    py: Python<'_>,
    path: PathBuf,
    header: &[u8],
    arrays: Vec<(u64, u64, Place)>,
    owner: Py<PyAny>,
) -> PyResult<()> {
    let (mut offset, owner) = (header.len() as u64, Arc::new(owner));
    let size = offset + arrays.iter().map(|(_, bytes, _)| bytes).sum::<u64>();
    released(py, || {
        OpenOptions::new().pin(0).save(path, size, |drive| {
            drive.write_at(header, 0)?;
            for (address, bytes, place) in arrays.into_iter().filter(|(_, bytes, _)| *bytes > 0) {
                // SAFETY: the package's own code passes contiguous arrays, and their library's current
                // stream.
                unsafe {
                    drive.write_raw(memory(place, address)?.owned_by(owner.clone()), bytes, offset)
                }?;
                offset += bytes;
            }
            Ok(())
        })
    })
}
