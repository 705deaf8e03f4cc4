//! The one error type: what was tried, why it failed, and what to do.

use std::{fmt, io};

use crate::nvme::spec::Status;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller may want to tell failures apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense on any machine or drive.
    Usage,
    /// The request does not fit this drive, file or buffer.
    Invalid,
    /// This machine, drive or GPU cannot do it.
    Unsupported,
    /// Host or GPU memory is too small.
    OutOfMemory,
    /// The operating system refused.
    Os,
    /// CUDA, its compiler or a kernel failed.
    Gpu,
    /// The drive failed a command. [`Error::nvme_status`] says how.
    Command(#[doc(hidden)] Status),
    /// The drive did not answer in time.
    Timeout,
    /// The drive broke the protocol, reported a fatal status, or is gone.
    Controller,
    /// The caller stopped the work: see [`interruptible`](crate::interruptible).
    Aborted,
    /// The data is not what it should be.
    #[doc(hidden)]
    Mismatch,
    /// An index names no row of its table, or one of a batch of ranges is out of bounds.
    Index,
}

/// A failure, with a remedy where we know one.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

/// Boxed, so that a result fits in registers on the paths that seldom fail.
#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    errno: Option<i32>,
}

impl Error {
    /// An error that says what failed and why.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), help: None, errno: None }))
    }

    /// An error of the operating system, met while doing `what`.
    #[doc(hidden)]
    pub fn os(what: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Os,
        };
        let text = cause.to_string();
        let reason = text.split(" (os error").next().unwrap_or(&text);
        let mut error = Self::new(kind, format!("{what}: {reason}"));
        error.0.errno = cause.raw_os_error();
        error
    }

    /// Sets the remedy.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Puts what was being tried in front of the message.
    #[doc(hidden)]
    #[must_use]
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    /// Adds a cause that NVMe has no status for, with its errno and its remedy.
    pub(crate) fn because(mut self, Self(cause): Self) -> Self {
        self.0.message = format!("{} ({})", self.0.message, cause.message);
        self.0.help = cause.help.or(self.0.help);
        self.0.errno = cause.errno.or(self.0.errno);
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What failed and why.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The `errno` of the system call that failed, if one did.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// The status of the command that failed, if one did: 0x281 is an unrecovered read error.
    pub fn nvme_status(&self) -> Option<u16> {
        let ErrorKind::Command(status) = self.kind() else { return None };
        Some(status.code())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a kind's name and a format string.
#[cfg_attr(feature = "internals", macro_export, doc(hidden))]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}
#[cfg(not(feature = "internals"))]
pub(crate) use error;
