//! The results of the checks, as text or JSON.

use nvm_gpu::{Path, Result};
use serde_json::json;

use crate::{
    ctl::print::print,
    machine::preflight::{Check, Status},
    process,
};

/// The checks so far. As text each is printed at once, so that a slow drive shows where it is slow.
pub(super) struct Findings {
    pub(super) checks: Vec<Check>,
    pub(super) quiet: bool,
}

impl Findings {
    pub(super) fn add(&mut self, checks: impl IntoIterator<Item = Check>) -> Result<()> {
        for check in checks {
            if !self.quiet {
                let Check { name, subject, status, message, help } = &check;
                let subject = subject.as_ref().map(|it| format!("{it}: ")).unwrap_or_default();
                print(format_args!("{status:<4}  {name:<18}  {subject}{message}"))?;
                help.iter().try_for_each(|help| print(format_args!("{:26}help: {help}", "")))?;
            }
            self.checks.push(check);
        }
        process::check_interrupt()
    }

    pub(super) fn failed(&self) -> Vec<&'static str> {
        let failed = self.checks.iter().filter(|check| check.status == Status::Fail);
        failed.map(|check| check.name).collect()
    }

    /// The keys are an interface.
    pub(super) fn to_json(&self, path: Option<Path>) -> serde_json::Value {
        let checks = self.checks.iter().map(|Check { name, subject, status, message, help }| {
            let status = status.to_string();
            json!({ "name": name, "subject": subject, "status": status, "message": message, "help": help })
        });
        json!({ "path": path.map(|path| path.to_string()), "checks": checks.collect::<Vec<_>>() })
    }
}
