//! Printing results.

use std::{
    fmt::Display,
    io::{self, Write},
};

use nvm_gpu::{Error, Result};
use serde_json::json;

use crate::{report, stderr};

/// Prints a line on stdout. A reader that has seen enough, such as `head`, is no failure.
pub(super) fn print(line: impl Display) -> Result<()> {
    match stderr::without_bar(|| writeln!(io::stdout(), "{}", stderr::printable(line))) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::os("cannot print the result", cause))
        }
        _ => Ok(()),
    }
}

/// The object of a run that has no result. The message on stderr follows in any case.
pub(super) fn print_json_error(error: &Error) {
    let _ = print_json(json!({ "error": report::error_json(error) }));
}

/// Prints a JSON object, with the schema's number added.
pub(super) fn print_json(mut object: serde_json::Value) -> Result<()> {
    object["schema"] = json!(report::SCHEMA);
    print(format_args!("{object:#}"))
}
