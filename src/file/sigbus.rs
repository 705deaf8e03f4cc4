//! Surviving a page of a mapped file that fails or is truncated away.
//!
//! Touching such a page raises SIGBUS. Our handler marks the mapping broken and puts zero pages in
//! its place, so the copy runs to its end; every copy checks the mark afterwards. That costs nothing
//! until it happens. A SIGBUS at any other address goes to the handler that was there before.

use std::{
    ffi::c_void,
    mem,
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use crate::{Result, error, system::page_bytes};

/// One guarded mapping. A seqlock covers `start` and `length`, since a handler can take no lock.
struct Slot {
    taken: AtomicBool,
    /// Odd while the range is valid. It grows with each change.
    sequence: AtomicUsize,
    start: AtomicUsize,
    length: AtomicUsize,
    /// The size of a page if the mapping is writable, and otherwise 0.
    written_page: AtomicUsize,
    broken: AtomicBool,
}

static SLOTS: [Slot; 256] = [const {
    Slot {
        taken: AtomicBool::new(false),
        sequence: AtomicUsize::new(0),
        start: AtomicUsize::new(0),
        length: AtomicUsize::new(0),
        written_page: AtomicUsize::new(0),
        broken: AtomicBool::new(false),
    }
}; 256];

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

impl Slot {
    /// The mapping's start and length, if the slot is in use and holds `address`. The slot of a mapping in which a
    /// thread has just faulted cannot be changing.
    fn range_around(&self, address: usize) -> Option<(usize, usize)> {
        let before = self.sequence.load(SeqCst);
        let (start, length) = (self.start.load(SeqCst), self.length.load(SeqCst));
        let is_whole = before % 2 == 1 && self.sequence.load(SeqCst) == before;
        (is_whole && address.wrapping_sub(start) < length).then_some((start, length))
    }
}

/// Returns whether `address` was ours, and can now be used.
fn repair(address: usize) -> bool {
    SLOTS.iter().any(|slot| {
        let Some((start, length)) = slot.range_around(address) else { return false };
        // The mark must be visible before any thread can read a zero page.
        slot.broken.store(true, SeqCst);
        // Writable memory counts against the commit limit, so only one page of that is replaced.
        let (start, length, protection) = match slot.written_page.load(SeqCst) {
            0 => (start, length, libc::PROT_READ),
            page => (address / page * page, page, libc::PROT_READ | libc::PROT_WRITE),
        };
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the range is a live mapping of ours, since a thread has just faulted in it, and
        // nothing holds a reference into it. mmap is a bare system call, so a handler may make it.
        unsafe { libc::mmap(start as _, length, protection, flags, -1, 0) != libc::MAP_FAILED }
    })
}

extern "C" fn on_sigbus(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. Its address means something only for a real fault.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr() as usize) };
    if is_fault && repair(address) {
        return;
    }
    let previous = PREVIOUS.get().map(|action| (action.sa_sigaction, action.sa_flags));
    // SAFETY: the previous handler has the signature that its flags declare, and `signal` and
    // `raise` may be called from a handler.
    unsafe {
        match previous {
            Some((libc::SIG_IGN, _)) if !is_fault => {}
            None | Some((libc::SIG_DFL | libc::SIG_IGN, _)) => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            Some((handler, flags)) if flags & libc::SA_SIGINFO != 0 => {
                type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            Some((handler, _)) => mem::transmute::<usize, extern "C" fn(i32)>(handler)(signal),
        }
    }
}

/// Keeps this library mapped after `dlclose`. Our handler cannot be removed, since a later one may
/// chain to it, and a thread that is stuck in the file system may outlive its drive.
pub fn stay_loaded() {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` stores a string there. With RTLD_NOLOAD,
    // `dlopen` only sets a flag on an object that is loaded already.
    unsafe {
        let mut own: libc::Dl_info = mem::zeroed();
        if libc::dladdr(on_sigbus as *const c_void, &mut own) != 0 {
            libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

/// Has the handler guard one mapping until this is dropped.
pub struct SigbusGuard(&'static Slot);

impl SigbusGuard {
    /// # Safety
    /// The range must be a mapping that outlives this, and that nothing borrows from.
    pub unsafe fn new(start: *const u8, length: usize, writable: bool) -> Result<Self> {
        // SAFETY: all zeros is a valid `sigaction`, and the handler does only what a handler may.
        PREVIOUS.get_or_init(|| unsafe {
            stay_loaded();
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = on_sigbus as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        });
        let slot = (SLOTS.iter().find(|slot| !slot.taken.swap(true, SeqCst)))
            .ok_or_else(|| error!(Unsupported, "{} files are mapped already", SLOTS.len()))?;
        slot.broken.store(false, SeqCst);
        slot.written_page.store(if writable { page_bytes() as usize } else { 0 }, SeqCst);
        slot.start.store(start as usize, SeqCst);
        slot.length.store(length, SeqCst);
        slot.sequence.fetch_add(1, SeqCst);
        Ok(Self(slot))
    }

    /// Whether a page has failed.
    #[inline]
    pub fn is_broken(&self) -> bool {
        self.0.broken.load(Relaxed)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        self.0.sequence.fetch_add(1, SeqCst);
        self.0.taken.store(false, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_reused_slot_never_shows_one_mapping_s_start_with_another_s_length() {
        // Kernel addresses, at which no fault of ours can be.
        const HIGH: usize = 0xffff << 48;
        let done = AtomicBool::new(false);
        thread::scope(|threads| {
            threads.spawn(|| {
                for (start, length) in [(HIGH, 4096), (HIGH + (1 << 30), 1 << 20)].repeat(500_000) {
                    // SAFETY: nothing faults in the range, so the handler never touches it.
                    drop(unsafe { SigbusGuard::new(start as _, length, false) }.unwrap());
                }
                done.store(true, SeqCst);
            });
            while !done.load(SeqCst) {
                assert!(SLOTS[..4].iter().all(|slot| slot.range_around(HIGH + 8192).is_none()));
            }
        });
    }
}
