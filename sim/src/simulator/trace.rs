//! A record of what lanes do to memory, for a checker of orderings.

use std::cell::RefCell;

use parking_lot::Mutex;

use crate::sys::nvm_access;

/// One thing that a kernel did.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Event {
    /// A kernel starts. The host has ordered it after all that earlier ones did.
    Launch { block_threads: u32 },
    /// A thread has used memory, or fenced.
    Access { thread: u32, kind: nvm_access, address: u64, bytes: u32 },
    /// These lanes of a warp have ordered their accesses among themselves.
    SyncWarp { warp: u32, lanes: u32 },
}

/// Receives events in the order in which they happened, and whether they are the resident kernel's.
/// One warp runs at a time, under this lock.
pub type Observer = Mutex<Box<dyn FnMut(bool, &[Event]) + Send>>;

thread_local! {
    static EVENTS: RefCell<Option<Vec<Event>>> = const { RefCell::new(None) };
}

pub fn is_on() -> bool {
    EVENTS.with_borrow(Option::is_some)
}

pub fn note(event: Event) {
    EVENTS.with_borrow_mut(|events| events.as_mut().map(|events| events.push(event)));
}

/// Runs `job` while no other kernel of the device runs, and tells `observer` what it did.
pub fn observe<T>(observer: &Observer, resident: bool, job: impl FnOnce() -> T) -> T {
    let mut tell = observer.lock();
    EVENTS.set(Some(Vec::new()));
    let result = job();
    tell(resident, &EVENTS.take().unwrap_or_default());
    parking_lot::MutexGuard::unlock_fair(tell);
    result
}
