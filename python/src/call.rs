//! Calling the library without the GIL, and turning its errors into Python's own exceptions.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use nvm_gpu::{Error, ErrorKind, Result, storage::Interrupted};
use pyo3::{exceptions::*, prelude::*};

/// Looking for a signal takes the GIL, so a short call never does.
const LOOK_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    /// Whether a signal handler is running inside one of this thread's calls, which holds locks.
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

pub fn exception(error: Error) -> PyErr {
    let text = error.to_string();
    match error.kind() {
        ErrorKind::Usage | ErrorKind::Invalid => PyValueError::new_err(text),
        ErrorKind::Index => PyIndexError::new_err(text),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(text),
        ErrorKind::Timeout => PyTimeoutError::new_err(text),
        // Python picks the subclass by the number: FileNotFoundError and the like.
        ErrorKind::Os | ErrorKind::Command(_) | ErrorKind::Controller => {
            PyOSError::new_err((error.raw_os_error().unwrap_or(libc::EIO), text))
        }
        _ => PyRuntimeError::new_err(text),
    }
}

/// Runs `work` while other Python threads run. All that takes a lock goes through here, since the
/// lock's holder may be waiting for the GIL. If a signal's handler raises, that is the result.
pub fn released<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(Interrupted<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    if IN_HANDLER.get() {
        return Err(PyRuntimeError::new_err(
            "a signal handler cannot use nvm_gpu while it has interrupted another of its calls",
        ));
    }
    let (mut raised, mut last_look) = (None, Instant::now());
    let mut interrupted = || {
        if raised.is_none() && last_look.elapsed() >= LOOK_EVERY {
            IN_HANDLER.set(true);
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            IN_HANDLER.set(false);
            last_look = Instant::now();
        }
        raised.is_some()
    };
    let result = py.detach(|| work(&mut interrupted));
    raised.map_or_else(|| result.map_err(exception), Err)
}
