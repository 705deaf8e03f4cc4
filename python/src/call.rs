//! Calling the library without the GIL, and turning its errors into Python's exceptions.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    mem::ManuallyDrop,
    ops::Deref,
    time::{Duration, Instant},
};

use nvm_gpu::{ArrayCounts, Error, ErrorKind, Info, Path, Result, raw::Gpu};
use pyo3::{
    exceptions::{PyKeyboardInterrupt, PyRuntimeError},
    prelude::*,
};

/// Checking for a signal takes the GIL, so a short call never does.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// While a signal handler runs inside one of this thread's calls, which may hold locks: the
    /// objects that the handler has let go of.
    static IN_HANDLER: RefCell<Option<Vec<Box<dyn Any>>>> = const { RefCell::new(None) };
    /// What a handler has raised during the current call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Usage, message)
}

pub fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Usage => "UsageError",
        ErrorKind::Invalid => "InvalidError",
        ErrorKind::Index => "RowIndexError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Os => "SystemCallError",
        ErrorKind::Command(_) => "CommandError",
        ErrorKind::Timeout => "DriveTimeoutError",
        ErrorKind::Controller => "ControllerError",
        ErrorKind::Aborted => "AbortedError",
        _ => "GpuError",
    };
    let details =
        (class, error.to_string(), error.help(), error.raw_os_error(), error.nvme_status());
    let make = |py: Python<'_>| {
        Ok(PyErr::from_value(py.import("nvm_gpu._errors")?.call_method1("make", details)?))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

/// Runs Python's signal handlers, and returns whether one has raised.
fn check_signals(last_check: &Cell<Instant>, dropped: &RefCell<Vec<Box<dyn Any>>>) -> bool {
    if RAISED.with_borrow(Option::is_none) && last_check.get().elapsed() >= SIGNAL_INTERVAL {
        IN_HANDLER.set(Some(Vec::new()));
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
        dropped.borrow_mut().extend(IN_HANDLER.take().into_iter().flatten());
        last_check.set(Instant::now());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Runs `work` while other Python threads run. All that takes a lock goes through here, since the
/// lock's holder may be waiting for the GIL. If a signal's handler raises, that is the result.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    if IN_HANDLER.with_borrow(Option::is_some) {
        return Err(PyRuntimeError::new_err(
            "a signal handler cannot use nvm_gpu while it has interrupted another of its calls",
        ));
    }
    let result = py.detach(|| {
        // The hook owns what handlers drop, and goes only once `work` has released its locks.
        let (last_check, dropped) = (Cell::new(Instant::now()), RefCell::default());
        nvm_gpu::interruptible(move || check_signals(&last_check, &dropped), work)
    });
    RAISED.take().map_or_else(|| result.map_err(exception), Err)
}

/// One of the library's objects. Dropping it may wait for kernels, so that happens without the GIL,
/// and Ctrl-C ends the wait.
pub struct Owned<T: Send + 'static>(ManuallyDrop<T>);

impl<T: Send> From<T> for Owned<T> {
    fn from(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the value.
        let mut value = Some(unsafe { ManuallyDrop::take(&mut self.0) });
        let defer = |later: &RefCell<Option<Vec<Box<dyn Any>>>>| {
            later.borrow_mut().as_mut().map(|later| later.push(Box::new(value.take())))
        };
        // Inside a signal handler, `defer` has kept the value for later. In a thread that is ending, the
        // value is dropped here, with the GIL.
        if !matches!(IN_HANDLER.try_with(defer), Ok(None)) {
            return;
        }
        // With no interpreter left, the value is dropped with the closure, and nobody who holds a
        // lock waits for the GIL.
        Python::try_attach(|py| {
            match released(py, || {
                drop(value);
                Ok(())
            }) {
                // A destructor cannot raise, so the interrupt is delivered again after it.
                // SAFETY: it only sets a flag, and may be called at any time.
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe {
                    pyo3::ffi::PyErr_SetInterrupt()
                },
                Err(error) => error.write_unraisable(py, None),
                Ok(()) => {}
            }
        });
    }
}

/// The result of a `close`. A forked child has nothing to close, which is the only thing that such a
/// call refuses as unsupported.
pub fn unless_forked(closed: Result<()>) -> Result<()> {
    closed.or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) })
}

/// The GPU with this index. `None` stands for host memory, which has no GPU.
pub fn gpu(index: Option<u32>) -> Result<Option<Gpu>> {
    #[cfg(feature = "simulator")]
    if std::env::var_os("NVM_TEST_SIMULATOR").is_some_and(|value| value == "1") {
        return Ok(Some(nvm_gpu_sim::shared_gpu()));
    }
    index.map(Gpu::open).transpose()
}

pub fn path(is_direct: bool) -> Path {
    if is_direct { Path::Direct } else { Path::Staged }
}

/// Hits, misses, evictions and write-backs.
pub type Counts = (u64, u64, u64, u64);

pub fn counts(counts: ArrayCounts) -> Counts {
    (counts.hits, counts.misses, counts.evictions, counts.write_backs)
}

/// The path, the reason and the warnings.
pub type InfoFields = (Option<String>, String, Vec<String>);

pub fn info(info: Info) -> InfoFields {
    (info.path.map(|path| path.to_string()), info.reason, info.warnings)
}
