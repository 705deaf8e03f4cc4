//! One lane: a coroutine that runs a kernel, and the calls by which the kernel hands control back.
//! `include/nvm/detail/simulator.cuh` declares those calls.

use std::{cell::Cell, ffi::c_void, ptr, sync::OnceLock, time::Instant};

use corosensei::{Coroutine, CoroutineResult, Yielder, stack::DefaultStack};
use nvm_gpu::{Error, Result};

use super::{
    block::Blocks,
    trace::{self, Event},
};
use crate::sys::nvm_access;

/// A kernel, which takes a pointer to its parameter.
pub type Entry = unsafe extern "C" fn(*const c_void);

const STACK_BYTES: usize = 64 << 10;

/// What several lanes do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Ballot,
    Match,
    Shuffle,
    SyncWarp,
}

/// Why a lane has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Another lane may run.
    Step,
    /// It wants to sleep for this many nanoseconds.
    Sleep(u32),
    /// It wants to know who else has arrived at this site.
    ActiveMask(u32),
    /// It waits for `lanes`.
    Collective { kind: Collective, lanes: u32, value: u64, from: u32 },
    /// It has faulted.
    Trap,
    /// Its thread has returned. Resuming it runs the thread with the number that it is given.
    Done,
}

/// The lane that is running.
#[derive(Clone, Copy)]
struct Current {
    /// Its way back to the scheduler.
    yielder: *const Yielder<u64, Pause>,
    blocks: *const Blocks,
    thread: u32,
}

thread_local! {
    static CURRENT: Cell<Current> =
        const { Cell::new(Current { yielder: ptr::null(), blocks: ptr::null(), thread: 0 }) };
    /// The clock of a seeded run.
    pub static SEEDED_CLOCK: Cell<Option<u64>> = const { Cell::new(None) };
}

pub struct Lane(Coroutine<u64, Pause, (), DefaultStack>);

impl Lane {
    /// A lane that is [`Pause::Done`].
    ///
    /// # Safety
    /// `entry` must be a kernel that is fit to run on `params` for as long as the lane is resumed, and
    /// `blocks` must live as long.
    pub unsafe fn new(entry: Entry, params: *const c_void, blocks: *const Blocks) -> Result<Self> {
        let stack = DefaultStack::new(STACK_BYTES)
            .map_err(|cause| Error::os("cannot allocate a lane's stack", cause))?;
        Ok(Self(Coroutine::with_stack(stack, move |yielder, mut thread| {
            loop {
                CURRENT.set(Current { yielder, blocks, thread: thread as u32 });
                // SAFETY: the promise of `new`'s caller.
                unsafe { entry(params) };
                thread = yielder.suspend(Pause::Done);
            }
        })))
    }

    /// Gives it the answer to its last pause, and runs it to the next.
    #[inline]
    pub fn resume(&mut self, answer: u64) -> Pause {
        match self.0.resume(answer) {
            CoroutineResult::Yield(pause) => pause,
            CoroutineResult::Return(()) => unreachable!("a lane loops for ever"),
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // SAFETY: nothing on its stack has a destructor, and kernel frames cannot be unwound.
        unsafe { self.0.force_reset() }
    }
}

#[inline]
fn suspend(pause: Pause) -> u64 {
    let current = CURRENT.get();
    // SAFETY: only kernels make these calls, and they run inside the lane that set `CURRENT`.
    let answer = unsafe { &*current.yielder }.suspend(pause);
    CURRENT.set(current);
    answer
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_thread() -> u32 {
    CURRENT.get().thread
}

fn with_blocks<T>(read: impl FnOnce(&Blocks) -> T) -> T {
    // SAFETY: only kernels get here, inside a lane, whose maker keeps the blocks alive.
    read(unsafe { &*CURRENT.get().blocks })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_block_threads() -> u32 {
    with_blocks(|blocks| blocks.threads)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_shared(bytes: u32) -> *const c_void {
    with_blocks(|blocks| blocks.of_thread(nvm_sim_thread()).memory(bytes as usize).as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_arrivals() -> u64 {
    with_blocks(|blocks| blocks.of_thread(nvm_sim_thread()).arrivals.as_ptr() as u64)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_now() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    // Kernels take zero to mean "not yet".
    1 + SEEDED_CLOCK
        .get()
        .unwrap_or_else(|| START.get_or_init(Instant::now).elapsed().as_nanos() as u64)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_sleep(nanoseconds: u32) {
    suspend(Pause::Sleep(nanoseconds));
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_step() {
    if SEEDED_CLOCK.get().is_some() || trace::is_on() {
        suspend(Pause::Step);
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_note(kind: nvm_access, address: u64, bytes: u32) {
    trace::note(Event::Access { thread: nvm_sim_thread(), kind, address, bytes });
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_trap() {
    suspend(Pause::Trap);
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_syncwarp(lanes: u32) {
    suspend(Pause::Collective { kind: Collective::SyncWarp, lanes, value: 0, from: 0 });
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_activemask(site: u32) -> u32 {
    suspend(Pause::ActiveMask(site)) as u32
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_ballot(lanes: u32, vote: bool) -> u32 {
    suspend(Pause::Collective { kind: Collective::Ballot, lanes, value: vote.into(), from: 0 })
        as u32
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_match(lanes: u32, key: u64) -> u32 {
    suspend(Pause::Collective { kind: Collective::Match, lanes, value: key, from: 0 }) as u32
}

#[unsafe(no_mangle)]
extern "C" fn nvm_sim_shuffle(lanes: u32, value: u64, from: u32) -> u64 {
    suspend(Pause::Collective { kind: Collective::Shuffle, lanes, value, from })
}
