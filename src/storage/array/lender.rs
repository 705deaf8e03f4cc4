//! Queues for a caller's kernels, with the arrays that were made on them.

use std::{collections::BTreeMap, io::Write, mem, ops::Range, sync::Arc};

use super::{ArrayShape, Cache, Claims, claims::Writing, sys};
use crate::{
    Error, Result, error,
    gpu::{self, GpuQueues, Grid, Kernel, Launch, Program, StreamHandle},
    storage::{Interrupted, Launcher},
};

/// The kernel that goes through a cache for the host.
pub const KEEPER: Program = crate::program!(nvm_array_keeper, "", "keeper.cu", ["keeper.h"]);

/// More would only wait for room in the queues.
const KEEPER_THREADS: u64 = 32768;
/// A GPU with a display ends a kernel that runs for seconds, so there one writes no more than this.
const WATCHED_BYTES: u64 = 16 << 20;
/// The caller's own streams may be gone by the time that an array is closed.
const DEFAULT_STREAM: StreamHandle = StreamHandle(0);

/// One launch of the keeper, over these slots of an array.
type Chore = (ArrayId, sys::nvm_chore, Range<u64>);

/// Names an array to its [`Lender`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ArrayId(u64);

impl ArrayId {
    /// That of the array with this descriptor.
    pub fn of(array: &sys::nvm_array) -> Self {
        Self(array.sets)
    }
}

/// A [`Launcher`] that keeps arrays in order around each launch.
pub struct Lender {
    // First, so that its kernels have ended before their memory is freed.
    launcher: Launcher,
    claims: Arc<Claims>,
    keeper: Option<Kernel<sys::nvm_keeper_params>>,
    arrays: BTreeMap<ArrayId, Cache>,
    /// Those that were dropped during a launch, and are closed after it.
    abandoned: Vec<ArrayId>,
    in_launch: bool,
    writing: Option<Writing>,
}

impl Lender {
    /// `claims` are those of the launcher's drive.
    pub fn new(launcher: Launcher, claims: &Arc<Claims>) -> Self {
        Self {
            launcher,
            claims: claims.clone(),
            keeper: None,
            arrays: BTreeMap::new(),
            abandoned: Vec::new(),
            in_launch: false,
            writing: None,
        }
    }

    /// The queues.
    pub fn queues(&self) -> &GpuQueues {
        self.launcher.queues()
    }

    /// As [`Launcher::begin`]. It is an error if the file of any array has changed.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    pub unsafe fn begin(&mut self, stream: StreamHandle) -> Result<gpu::sys::nvm_drive> {
        self.arrays.values().try_for_each(Cache::check_current)?;
        // SAFETY: the caller's promise.
        unsafe { self.lend(stream) }
    }

    /// As [`Launcher::end`]. It also waits for the prefetches that no thread did.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    pub unsafe fn end(&mut self, stream: StreamHandle, interrupted: Interrupted<'_>) -> Result<()> {
        let settle = |(&id, cache): (_, &Cache)| (id, sys::NVM_CHORE_SETTLE, 0..cache.slots());
        let chores: Vec<_> = self.arrays.iter().map(settle).collect();
        // SAFETY: the caller's promise.
        let result = unsafe { self.finish(stream, &chores, interrupted) };
        mem::take(&mut self.abandoned).into_iter().for_each(|id| self.abandon(id));
        result
    }

    /// Makes an array, and returns what a kernel takes as an `nvm::Array`.
    pub fn create_array(&mut self, shape: &ArrayShape) -> Result<sys::nvm_array> {
        self.require_no_launch("make")?;
        let queues = self.launcher.queues();
        let cache = Cache::new(queues, &self.claims, shape)?;
        if self.keeper.is_none() {
            self.keeper = Some(Kernel::load(&**queues.device(), &KEEPER, queues.defines())?);
        }
        let descriptor = cache.descriptor();
        self.arrays.insert(ArrayId::of(&descriptor), cache);
        Ok(descriptor)
    }

    /// What its cache has done so far.
    pub fn counts(&self, id: ArrayId) -> Result<sys::nvm_array_counts> {
        self.cache(id)?.counts()
    }

    /// Writes its dirty lines back, and flushes the drive. It is an error if any write-back has failed
    /// since the last flush, even one that is now made good.
    pub fn flush(&mut self, id: ArrayId, interrupted: Interrupted<'_>) -> Result<()> {
        self.require_no_launch("flush")?;
        let written = self.write_back(id, interrupted);
        written.and(self.cache(id)?.take_failed_write())
    }

    fn write_back(&mut self, id: ArrayId, interrupted: Interrupted<'_>) -> Result<()> {
        let cache = self.cache(id)?;
        if !cache.is_writable() {
            return Ok(());
        }
        // Over a file that has changed, the lines would undo someone else's writes.
        if let Err(error) = cache.check_current()
            && cache.dirty_lines()? > 0
        {
            return Err(error);
        }
        let (slots, has_watchdog) = (cache.slots(), self.queues().device().info().watchdog);
        let share = if has_watchdog { WATCHED_BYTES / cache.line_bytes() } else { slots };
        let clean = |first| (id, sys::NVM_CHORE_CLEAN, first..slots.min(first + share));
        let mut chores: Vec<_> = (0..slots).step_by(share as usize).map(clean).collect();
        chores.push((id, sys::NVM_CHORE_FLUSH, 0..1));
        // SAFETY: the default stream is always there.
        unsafe {
            self.lend(DEFAULT_STREAM)?;
            self.finish(DEFAULT_STREAM, &chores, interrupted)
        }
    }

    /// Flushes it, and frees it even if that fails. The error then says how much was lost. During a
    /// launch it does neither.
    pub fn close(&mut self, id: ArrayId, interrupted: Interrupted<'_>) -> Result<()> {
        self.require_no_launch("close")?;
        self.cache(id)?;
        let flushed = self.write_back(id, interrupted);
        let cache = self.arrays.remove(&id);
        flushed.map_err(|error| {
            error.context(match cache.map(|cache| cache.dirty_lines()) {
                Some(Ok(1)) => "an array was closed with 1 dirty line, which is lost".into(),
                Some(Ok(lines @ 2..)) => {
                    format!("an array was closed with {lines} dirty lines, which are lost")
                }
                _ => "an array was closed, and its writes may be lost".into(),
            })
        })
    }

    /// Closes every array, and returns the first failure.
    pub fn close_all(&mut self) -> Result<()> {
        let ids: Vec<_> = self.arrays.keys().copied().collect();
        ids.into_iter().map(|id| self.close(id, &mut || false)).fold(Ok(()), Result::and)
    }

    /// Closes it, now or after the launch, for a caller that cannot take a result.
    pub fn abandon(&mut self, id: ArrayId) {
        if self.in_launch {
            self.abandoned.push(id);
        } else if let Err(error) = self.close(id, &mut || false) {
            report_loss(&error);
        }
    }

    /// An error unless the array is one of these queues', and open.
    pub fn require_array(&self, id: ArrayId) -> Result<()> {
        self.cache(id).map(drop)
    }

    fn cache(&self, id: ArrayId) -> Result<&Cache> {
        (self.arrays.get(&id)).ok_or_else(|| {
            error!(Usage, "these queues have no such array: it is closed, or another's")
        })
    }

    /// An error during a launch, which says that an array cannot be treated so.
    pub fn require_no_launch(&self, verb: &str) -> Result<()> {
        if self.in_launch {
            return Err(error!(Usage, "cannot {verb} an array while its queues are in a launch"));
        }
        Ok(())
    }

    /// # Safety
    /// `stream` must be a live stream of the device.
    unsafe fn lend(&mut self, stream: StreamHandle) -> Result<gpu::sys::nvm_drive> {
        let writing = self.claims.drive().namespace().is_writable().then(|| self.claims.writing());
        // SAFETY: the caller's promise.
        let drive = unsafe { self.launcher.begin(stream) }?;
        (self.in_launch, self.writing) = (true, writing);
        Ok(drive)
    }

    /// Does the chores after what is on `stream`, one by one, and ends the launch.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    unsafe fn finish(
        &mut self,
        stream: StreamHandle,
        chores: &[Chore],
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the launches are kept until the stream has been waited for.
        let started = chores.iter().map(|chore| unsafe { self.start(stream, chore) });
        let launches: Vec<_> = started.collect();
        // SAFETY: the caller's promise.
        let ended = unsafe { self.launcher.end(stream, interrupted) };
        let started = launches.into_iter().try_for_each(|launch| launch.map(drop));
        (self.in_launch, self.writing) = (false, None);
        // Every fault is taken, so that none is blamed on a later launch.
        self.arrays.values().map(Cache::take_fault).fold(started.and(ended), Result::and)
    }

    /// # Safety
    /// `stream` must be a live stream of the device, and the array must outlive the result.
    unsafe fn start(
        &self,
        stream: StreamHandle,
        &(id, chore, ref slots): &Chore,
    ) -> Result<Box<dyn Launch>> {
        let cache = self.cache(id)?;
        let keeper = self.keeper.as_ref().expect("it is loaded with the first array");
        let resident = self.queues().device().info().resident_threads;
        let threads = (slots.end - slots.start).min(KEEPER_THREADS).min(resident.into());
        let threads = threads.next_multiple_of(32) as u32;
        let params = sys::nvm_keeper_params {
            array: cache.descriptor(),
            chore,
            threads,
            first_slot: slots.start as u32,
            end_slot: slots.end as u32,
        };
        // SAFETY: this is the kernel's structure, and the caller vouches for the rest.
        unsafe {
            let mut launch = keeper.enqueue(stream, Grid::covering(threads), &params)?;
            // The host build has no streams to keep kernels in order.
            launch.precede(stream)?;
            Ok(launch)
        }
    }
}

/// A destructor has no result to put this in, and lost writes must not go unsaid.
fn report_loss(error: &Error) {
    let _ = writeln!(std::io::stderr(), "nvm-gpu: error: {error}");
}

impl Drop for Lender {
    fn drop(&mut self) {
        if self.in_launch {
            // SAFETY: the default stream is always there.
            let _ = unsafe { self.end(DEFAULT_STREAM, &mut || false) };
        }
        if let Err(error) = self.close_all() {
            report_loss(&error);
        }
    }
}
