//! What every tool does at its edges: signals, resource limits and the exit status.

use std::{
    io,
    process::ExitCode,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use nix::{
    errno::Errno,
    libc,
    sys::{
        resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
        signal::Signal::{self, *},
    },
};
use nvm_gpu::{Error, ErrorKind, Result, error};
use signal_hook::flag;

use crate::stderr::say;

/// The number of the last signal that has asked for a stop, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Whether the tool was started to ignore it, as by `nohup`.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call changes nothing but that.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn register_handlers() -> io::Result<()> {
    let has_come = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU] {
        if matches!(signal, SIGINT | SIGTERM) {
            flag::register_conditional_default(signal as i32, has_come.clone())?;
        } else if is_ignored(signal) {
            continue;
        }
        flag::register(signal as i32, has_come.clone())?;
        flag::register_usize(signal as i32, SIGNAL.clone(), signal as usize)?;
    }
    // The hard limit on CPU time kills. A soft limit below it sends SIGXCPU first.
    match getrlimit(Resource::RLIMIT_CPU)? {
        (soft, hard) if soft == hard && (2..RLIM_INFINITY).contains(&hard) => {
            Ok(setrlimit(Resource::RLIMIT_CPU, hard - 1, hard)?)
        }
        _ => Ok(()),
    }
}

/// From now on a signal asks for an orderly stop. After one, Ctrl-C or SIGTERM ends the process.
pub fn catch_signals() -> Result<()> {
    register_handlers().map_err(|cause| Error::os("cannot catch signals", cause))
}

pub fn pending_signal() -> Option<Signal> {
    Signal::try_from(SIGNAL.load(Relaxed) as i32).ok()
}

/// Runs `work`, whose waits for a drive or a kernel end once a signal has arrived.
pub fn interruptible<T>(work: impl FnOnce() -> T) -> T {
    nvm_gpu::interruptible(|| pending_signal().is_some(), work)
}

pub fn check_interrupt() -> Result<()> {
    pending_signal().map_or(Ok(()), |_| Err(error!(Aborted, "interrupted")))
}

/// Names the signal or the resource limit behind an error.
pub fn explain(error: Error) -> Error {
    let has_size_limit =
        getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(soft, _)| soft != RLIM_INFINITY);
    match (pending_signal(), error.raw_os_error().map(Errno::from_raw)) {
        _ if error.help().is_some() => error,
        (Some(SIGXCPU), _) => {
            error.with_help("the limit on CPU time was reached: raise `ulimit -t`")
        }
        (Some(signal), _) if error.kind() == ErrorKind::Aborted && signal != SIGINT => {
            Error::new(ErrorKind::Aborted, format!("{} ({signal})", error.message()))
        }
        (_, Some(Errno::EFBIG)) if has_size_limit => error.with_help("raise `ulimit -f`"),
        (_, Some(Errno::EMFILE)) => error.with_help("raise `ulimit -n`"),
        _ => error,
    }
}

/// Runs a tool, and reports its result: 0 on success, 2 on bad usage, and 1 on any other failure.
pub fn main(tool: impl FnOnce() -> Result<()>) -> ExitCode {
    // With a handler, a write past `ulimit -f` fails, and does not end the process.
    let _ = flag::register(SIGXFSZ as i32, Arc::default());
    let Err(error) = tool().map_err(explain) else { return ExitCode::SUCCESS };
    say(format_args!("error: {error}"));
    ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
}
