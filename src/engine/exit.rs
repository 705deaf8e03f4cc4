//! Finishing writes as the process exits.
//!
//! No language promises to destroy what is left at exit. An unchecked scatter needs our threads to reach
//! its file, and an array's dirty lines need a kernel. So whatever can have such work is listed here.

use std::{
    collections::BTreeSet,
    process,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::failure;
use crate::{Error, Result, cuda::Device, error, file};

/// How long the exit waits for a thread that is inside a call. Python may have frozen that thread for good.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Something that a GPU may still be working for.
pub trait Unfinished: Send + Sync {
    /// Waits for its work, and brings its writes to the drive.
    fn finish_at_exit(&self) -> Result<()>;
}

/// The error for work whose lock could not be had within `LOCK_TIMEOUT`.
pub fn in_use() -> Error {
    error!(
        Timeout,
        "another thread is using a drive as the process exits, so its writes may be lost"
    )
}

/// The error for writes that were still on a GPU when its context ended.
pub fn context_is_gone() -> Error {
    error!(
        Gpu,
        "a CUDA context was destroyed before its writes were checked or flushed, so they may be lost"
    )
}

struct Registry {
    work: Vec<Weak<dyn Unfinished>>,
    /// The CUDA contexts since whose creation the handler has been installed.
    contexts: BTreeSet<u64>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { work: Vec::new(), contexts: BTreeSet::new() });
/// The process whose work is in the registry. A forked child must neither finish that nor wait for the lock.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Has `work` on `device` finished at exit, if it still exists then.
pub fn register(device: &dyn Device, work: Weak<dyn Unfinished>) {
    extern "C" fn handler() {
        finish_all();
    }

    let mut registry = REGISTRY.lock();
    if PROCESS.swap(process::id(), SeqCst) != process::id() {
        registry.work.clear();
    }
    registry.work.retain(|known| known.strong_count() > 0);
    registry.work.push(work);
    // Handlers run in reverse order, and this one must come before that of CUDA's runtime, which ends the
    // context. So it is installed again after each new context.
    if registry.contexts.insert(device.info().context) {
        file::stay_loaded();
        // SAFETY: the handler takes no argument, and this library is never unloaded.
        unsafe { libc::atexit(handler) };
    }
}

/// Waits for all unchecked calls of this process, writes all arrays' dirty lines back, and prints every
/// failure that no call has returned. Everything stays open.
///
/// `exit` does this by itself. Call it before ending the process in a way that runs no exit handlers, or
/// before a language's runtime frees the memory that the calls use.
pub fn finish_all() {
    if PROCESS.load(SeqCst) != process::id() {
        return;
    }
    let all: Vec<Arc<dyn Unfinished>> =
        REGISTRY.lock().work.iter().filter_map(Weak::upgrade).collect();
    for work in all {
        if let Err(error) = work.finish_at_exit() {
            failure::print(&error);
        }
    }
    failure::print_uncollected();
}
