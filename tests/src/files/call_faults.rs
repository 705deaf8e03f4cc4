//! Switches that hold up a drive's system calls, or make them fail.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use nix::libc;
use nvm_gpu::Drive;

use super::eventually;

#[derive(Default)]
pub struct CallFaults {
    /// While it is set, each call waits before it begins.
    pub is_held: AtomicBool,
    /// While it is set, each call fails with `EIO`.
    pub fails: AtomicBool,
}

impl CallFaults {
    /// The switches for the first file set of `drive`, both off.
    pub fn of(drive: &Drive) -> Arc<Self> {
        let faults = Arc::<Self>::default();
        let seen = faults.clone();
        drive.file_sets()[0].intercept(Box::new(move |_| {
            eventually(|| (!seen.is_held.load(SeqCst)).then_some(()));
            if seen.fails.load(SeqCst) {
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            Ok(usize::MAX)
        }));
        faults
    }
}
