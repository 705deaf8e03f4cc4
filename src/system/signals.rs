//! Signals that a thread of ours must not get.

use nix::sys::signal::{SigSet, Signal};

/// A write past `ulimit -f` sends SIGXFSZ to its thread, which would end the process. A thread that
/// has called this gets only the error.
pub fn block_file_size_signal() {
    SigSet::from(Signal::SIGXFSZ).thread_block().expect("the signal exists");
}
