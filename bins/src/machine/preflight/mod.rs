//! What stands between a machine and the direct path, as far as sysfs and procfs can tell.

mod devices;
mod host;
mod nvidia;

use std::fmt;

pub use self::{
    devices::{check_drive, check_gpu, check_route},
    host::check_host,
    nvidia::check_nvidia_driver,
};
use nvm_gpu::Error;

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Nothing needs to change.
    Ok,
    /// It rules out the direct path or slows it, or may.
    Warn,
    /// It was tried, and did not work.
    Fail,
    /// It could not be seen or tried.
    Skip,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warn => "warn",
            Self::Fail => "fail",
            Self::Skip => "skip",
        })
    }
}

/// One finding.
#[derive(Clone, Debug)]
pub struct Check {
    /// What was looked at. These names are an interface.
    pub name: &'static str,
    /// The device that it is about, if it is about one.
    pub subject: Option<String>,
    /// How it came out.
    pub status: Status,
    /// What was found.
    pub message: String,
    /// What to change.
    pub help: Option<String>,
}

impl Check {
    /// A finding about the machine as a whole.
    pub fn new(name: &'static str, status: Status, message: impl Into<String>) -> Self {
        Self { name, subject: None, status, message: message.into(), help: None }
    }

    /// A finding that needs no change.
    pub fn ok(name: &'static str, message: impl Into<String>) -> Self {
        Self::new(name, Status::Ok, message)
    }

    /// A warning, and its remedy.
    pub fn warn(name: &'static str, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..Self::new(name, Status::Warn, message) }
    }

    /// Why something could not be seen or tried.
    pub fn skip(name: &'static str, message: impl Into<String>) -> Self {
        Self::new(name, Status::Skip, message)
    }

    /// A finding with an error's cause and remedy.
    pub fn of_error(name: &'static str, status: Status, error: &Error) -> Self {
        Self { help: error.help().map(Into::into), ..Self::new(name, status, error.message()) }
    }

    /// Names the device that it is about.
    #[must_use]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}
