//! libnvm's progress lines.

use nvm_gpu::Result;

use crate::{
    progress::waiting,
    stderr::{begin_line, say},
};

/// Says what is starting, and on the same line how it ended.
pub fn step<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    begin_line(format_args!("{what}... "));
    let result = waiting(what, work);
    say(if result.is_ok() { "DONE" } else { "FAIL" });
    result
}
