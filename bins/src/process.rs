//! What every tool does at its edges: signals, messages and the exit status.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use nvm_gpu::{Error, ErrorKind, Result, error};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static QUIET: AtomicBool = AtomicBool::new(false);

/// From now on Ctrl-C and SIGTERM ask for an orderly stop. A second one ends the process.
pub fn catch_signals() -> Result<()> {
    [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        flag::register_conditional_default(signal, INTERRUPTED.clone())
            .and_then(|_| flag::register(signal, INTERRUPTED.clone()))
            .map(drop)
            .map_err(|cause| Error::os("cannot catch signals", cause))
    })
}

/// Runs `work`, whose waits for a drive or a kernel end once a signal has arrived.
pub fn interruptible<T>(work: impl FnOnce() -> T) -> T {
    nvm_gpu::interruptible(|| INTERRUPTED.load(Ordering::Relaxed), work)
}

pub fn check_interrupt() -> Result<()> {
    if INTERRUPTED.load(Ordering::Relaxed) { Err(error!(Aborted, "interrupted")) } else { Ok(()) }
}

/// Prints a line on stderr. If that is closed there is nobody to tell, and no reason to stop.
pub fn say(line: impl Display) {
    begin_line(format_args!("{line}\n"));
}

/// The same, without ending the line.
pub fn begin_line(text: impl Display) {
    if !QUIET.load(Ordering::Relaxed) {
        let _ = io::stderr().write_all(text.to_string().as_bytes());
    }
}

/// Runs `work` with nothing said.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    QUIET.store(true, Ordering::Relaxed);
    let result = work();
    QUIET.store(false, Ordering::Relaxed);
    result
}

/// Reports a tool's result: 0 on success, 2 on bad usage, and 1 on any other failure.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    say(format_args!("error: {error}"));
    ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
}
