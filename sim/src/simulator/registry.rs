//! The kernels that were compiled for the simulator. `NVM_KERNEL` registers each before `main`.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char},
};

use nvm_gpu::{Result, error};
use parking_lot::Mutex;

use super::lane::Entry;

static KERNELS: Mutex<BTreeMap<&[u8], Entry>> = Mutex::new(BTreeMap::new());

/// # Safety
/// `name` must be a string literal.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_sim_register(name: *const c_char, entry: Entry) {
    // SAFETY: the caller's promise.
    KERNELS.lock().insert(unsafe { CStr::from_ptr(name) }.to_bytes(), entry);
}

pub fn find(name: &str) -> Result<Entry> {
    let entry = KERNELS.lock().get(name.as_bytes()).copied();
    entry.ok_or_else(|| error!(Gpu, "{name} was not compiled for the CPU simulator"))
}
