//! The state behind a set of [`Queues`](crate::Queues): the open launch, the arrays and the buffers.

use std::{
    any::Any,
    collections::BTreeMap,
    io::{self, Write},
    ops::Range,
    sync::{Arc, Weak},
};

use super::{
    access::ByteAccess,
    array::{
        cache::{ArrayShape, Cache},
        sys,
    },
    pins::{Demand, PageTier, View, changed_under_graph},
    range_lock::{RangeLocks, WriteBack},
    unchecked::{Held, Unchecked},
};
use crate::{
    Error, Result,
    cuda::{Grid, Kernel, Launch, Program, Stream},
    error,
    queue::{GpuQueues, Outcome, Progress},
    wait,
};

/// The kernel that sweeps a cache for the host.
pub const SWEEP: Program = crate::program!(nvm_cache_sweep, "array/", "sweep.cu", ["sweep.h"]);

/// More would only wait for room in the queues.
const SWEEP_THREADS: u64 = 32768;
/// A GPU with a display ends a kernel that runs for seconds, so there one writes no more than this.
const WATCHDOG_BYTES: u64 = 16 << 20;

/// One launch of the sweep kernel: an array's serial number, the operation, and the slots.
/// Those of a write-back are places in the cache's write order.
type Sweep = (u32, sys::nvm_sweep_op, Range<u64>);

/// The time from `begin` to `end`.
struct OpenLaunch {
    streams: Vec<Stream>,
    waits: bool,
    held: Held,
    /// Arrays that were dropped during the launch, and are closed after it.
    dropped: Vec<u32>,
}

pub struct LaunchState {
    pub queues: GpuQueues,
    _access: ByteAccess,
    tier: Option<Arc<PageTier>>,
    locks: Arc<RangeLocks>,
    sweep: Option<Kernel<sys::nvm_sweep_params>>,
    /// By their serial numbers, which are never reused.
    arrays: BTreeMap<u32, Cache>,
    last_serial: u32,
    buffers: Vec<Weak<dyn Any + Send + Sync>>,
    launch: Option<OpenLaunch>,
    unchecked: Option<Unchecked>,
    /// That of an unchecked launch, until a call returns it.
    failure: Option<Error>,
}

impl LaunchState {
    pub fn new(
        mut queues: GpuQueues,
        locks: Arc<RangeLocks>,
        tier: Option<Arc<PageTier>>,
        has_pread: bool,
    ) -> Result<Self> {
        let _access = ByteAccess::new(&mut queues, tier.as_ref(), has_pread)?;
        let (sweep, arrays, last_serial, buffers, launch, unchecked, failure) = Default::default();
        Ok(Self {
            queues,
            _access,
            tier,
            locks,
            sweep,
            arrays,
            last_serial,
            buffers,
            launch,
            unchecked,
            failure,
        })
    }

    pub fn in_launch(&self) -> bool {
        self.launch.is_some()
    }

    /// Has every launch keep `buffer` alive.
    pub fn adopt(&mut self, buffer: Arc<dyn Any + Send + Sync>) {
        self.buffers.retain(|buffer| buffer.strong_count() > 0);
        self.buffers.push(Arc::downgrade(&buffer));
        if let Some(launch) = &mut self.launch {
            launch.held.buffers.push(buffer);
        }
    }

    /// Starts a launch of kernels on `streams`. It is an error if any array's file has changed.
    ///
    /// With `owner`, which must keep this state alive, the launch will not wait and may be captured.
    ///
    /// # Safety
    /// They must be live streams until `end`.
    pub unsafe fn begin(
        &mut self,
        streams: &[Stream],
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "these queues are in a launch already")
                .with_help("kernels on two streams at once need two sets of queues"));
        }
        self.arrays.values().try_for_each(Cache::check_current)?;
        let (device, mut plain, mut captured) =
            (self.queues.device().clone(), Vec::new(), Vec::new());
        for &stream in streams {
            // SAFETY: the caller's promise.
            if unsafe { device.check_stream(stream) }? { &mut captured } else { &mut plain }
                .push(stream);
        }
        for &stream in &captured {
            let owner = owner.clone().ok_or_else(|| {
                error!(Unsupported, "a launch that waits cannot be captured in a CUDA graph")
                    .with_help("launch without a check, and check the queues after the replays")
            })?;
            self.tier.iter().try_for_each(|tier| tier.watch())?;
            let graph = Arc::new(());
            self.unchecked.get_or_insert_default().graphs.push(Arc::downgrade(&graph));
            // SAFETY: the caller's promise.
            unsafe { device.keep_with_graph(stream, Box::new((graph, owner))) }?;
            // During a capture, the others get no kernel.
            plain.clear();
        }
        if let Some(unchecked) = &mut self.unchecked {
            // SAFETY: the caller's promise.
            unsafe { unchecked.precede(&plain) }?;
        }
        self.open_launch(plain, owner.is_none())?;
        self.arrays.values_mut().for_each(|cache| cache.may_be_dirty = cache.is_writable());
        Ok(())
    }

    fn open_launch(&mut self, streams: Vec<Stream>, waits: bool) -> Result<()> {
        let writing = self.queues.volume().is_writable().then(|| self.locks.writing(None));
        let view = self.tier.as_ref().map(|tier| tier.current()).transpose()?;
        self.queues.begin()?;
        let held = Held {
            buffers: self.buffers.iter().filter_map(Weak::upgrade).collect(),
            writing,
            view,
        };
        self.launch = Some(OpenLaunch { streams, waits, held, dropped: Vec::new() });
        Ok(())
    }

    /// Ends a caller's launch. If that waits, it also returns the failure of unchecked ones.
    pub fn finish(&mut self) -> Result<()> {
        let Some(launch) = self.launch.take_if(|launch| !launch.waits) else {
            let ended = self.end(None, None).map(drop);
            return self.failure.take().map_or(ended, Err);
        };
        let unchecked = self.unchecked.get_or_insert_default();
        unchecked.add(launch.held);
        let mut marked = Ok(());
        if !launch.streams.is_empty() {
            unchecked.last_marks = launch.streams.len();
        }
        for stream in launch.streams {
            // SAFETY: the caller of `begin` keeps its streams until now.
            let mark = unsafe { self.queues.device().mark(stream) };
            marked = marked.and(mark.map(|mark| unchecked.marks.push(mark)));
        }
        launch.dropped.into_iter().for_each(|serial| self.drop_array(serial));
        marked
    }

    /// Waits for the unchecked launches, and keeps their failure.
    fn settle(&mut self) {
        if self.unchecked.is_some()
            && let Err(error) =
                self.open_launch(Vec::new(), true).and_then(|()| self.end(None, None))
        {
            self.failure.get_or_insert(error);
        }
    }

    /// The same, and returns that.
    pub fn check(&mut self) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "cannot check queues that are in a launch"));
        }
        let had_graphs = self.has_graphs();
        self.settle();
        self.failure.take().map_or(Ok(()), Err)?;
        self.arrays.values().filter(|_| had_graphs).try_for_each(Cache::check_current)
    }

    fn has_graphs(&self) -> bool {
        self.unchecked.as_ref().is_some_and(|unchecked| !unchecked.graphs.is_empty())
    }

    /// After a launch that waited, with `view`: readies the queues for the graphs that are left.
    fn keep_for_graphs(&mut self, mut unchecked: Unchecked, view: Option<View>) -> Result<()> {
        let changes = |view: &Option<View>| view.as_ref().map(|view| view.changes);
        let has_changed = changes(&unchecked.held.view) != changes(&view);
        if !unchecked.graphs.is_empty() {
            unchecked.held.view = view;
            self.unchecked = Some(unchecked);
            wait::uninterrupted(|| self.queues.begin())?;
        }
        if has_changed { Err(changed_under_graph(self.queues.volume().name())) } else { Ok(()) }
    }

    /// Waits for the launch's streams, for `timed` if that is given, and for the prefetches that no
    /// thread waited for. It is an error if any request or access failed.
    pub fn end(
        &mut self,
        timed: Option<Result<Box<dyn Launch>>>,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let drain =
            |(&serial, cache): (_, &Cache)| (serial, sys::NVM_SWEEP_DRAIN, 0..cache.slots());
        let sweeps: Vec<_> = self.arrays.iter().map(drain).collect();
        self.end_with(timed, &sweeps, progress)
    }

    fn end_with(
        &mut self,
        timed: Option<Result<Box<dyn Launch>>>,
        sweeps: &[Sweep],
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let mut launch = self.launch.take().ok_or_else(|| error!(Usage, "no launch has begun"))?;
        let device = self.queues.device().clone();
        // SAFETY: the caller of `begin` keeps its streams until now.
        let marks = launch.streams.iter().map(|&stream| unsafe { device.mark(stream) });
        let mut work: Vec<_> = timed.into_iter().chain(marks).collect();
        let mut unchecked = self.unchecked.take().unwrap_or_default();
        work.extend(unchecked.marks.drain(..).map(Ok));
        let had_graphs = !unchecked.graphs.is_empty();
        // A graph that goes during the wait is kept until the next.
        unchecked.graphs.retain(|graph| graph.strong_count() > 0);
        let replayed = if had_graphs { device.wait_for_replays() } else { Ok(()) };
        // The sweeps have a stream of ours, since a flush has none of the caller's.
        let lease = (!sweeps.is_empty()).then(|| device.lease_stream()).transpose();
        let started = lease.as_ref().map_err(Clone::clone).and_then(|lease| {
            let Some(&(stream, _)) = lease.as_ref() else { return Ok(()) };
            // SAFETY: the stream is leased, and it and the arrays last until `work` has ended below.
            unsafe {
                work.iter_mut().flatten().try_for_each(|earlier| earlier.precede(stream))?;
                work.extend(sweeps.iter().map(|sweep| self.start(stream, sweep)));
            }
            Ok(())
        });
        let ended = self.queues.end(work, progress);
        // Every fault is taken, so that none is blamed on a later launch.
        let faults = self.arrays.values().map(Cache::take_fault).fold(Ok(()), Result::and);
        let (dropped, view) = (std::mem::take(&mut launch.dropped), launch.held.view.take());
        drop(launch);
        let kept = if had_graphs { self.keep_for_graphs(unchecked, view) } else { Ok(()) };
        dropped.into_iter().for_each(|serial| self.drop_array(serial));
        let outcome = replayed
            .and(started)
            .and(ended)
            .and_then(|outcome| faults.and(kept).map(|()| outcome))?;
        if let (Some(tier), (start, end @ 1..)) = (&self.tier, outcome.unpinned) {
            let range = start..end.min(self.queues.volume().bytes());
            tier.prepare(
                Some(&device),
                &Demand { range, rows: Some((outcome.commands, 0)), waits: false },
            )?;
        }
        Ok(outcome)
    }

    /// # Safety
    /// `stream` must be a live stream of the device, and the array must outlive the result.
    unsafe fn start(
        &self,
        stream: Stream,
        &(serial, op, ref slots): &Sweep,
    ) -> Result<Box<dyn Launch>> {
        let kernel = self.sweep.as_ref().expect("it is loaded with the first array");
        let (cache, volume) = (self.array(serial)?, self.queues.volume());
        let (order, most) = match op {
            // Only one warp's commands are sure to reach a drive in order.
            sys::NVM_SWEEP_WRITE_BACK if volume.crosses_pcie() => {
                (cache.write_order(), 32 * volume.members().len() as u64)
            }
            sys::NVM_SWEEP_WRITE_BACK => (cache.write_order(), SWEEP_THREADS),
            _ => (0, SWEEP_THREADS),
        };
        let resident = self.queues.device().info().resident_threads;
        let threads = (slots.end - slots.start).min(most).min(resident.into());
        let threads = threads.next_multiple_of(32) as u32;
        let (array, first_slot, end_slot) =
            (cache.descriptor(), slots.start as u32, slots.end as u32);
        let params = sys::nvm_sweep_params { array, order, op, threads, first_slot, end_slot };
        // SAFETY: this is the kernel's structure, and the caller vouches for the rest.
        unsafe { kernel.launch(stream, Grid::covering(threads), &params) }
    }

    /// Makes an array. `write_back` turns its serial number into a way to call [`Self::write_back`].
    pub fn create_array(
        &mut self,
        shape: &ArrayShape,
        write_back: impl FnOnce(u32) -> WriteBack,
    ) -> Result<sys::nvm_array> {
        self.require_no_launch("make")?;
        let exhausted = || error!(Unsupported, "these queues have made 2^32 arrays");
        let serial = self.last_serial.checked_add(1).ok_or_else(exhausted)?;
        let write_back = shape.writable.then(|| write_back(serial));
        let cache = Cache::new(&self.queues, &self.locks, shape, serial, write_back)?;
        if self.sweep.is_none() {
            self.sweep =
                Some(Kernel::load(&**self.queues.device(), &SWEEP, self.queues.defines())?);
        }
        self.last_serial = serial;
        Ok(self.arrays.entry(serial).or_insert(cache).descriptor())
    }

    pub fn array(&self, serial: u32) -> Result<&Cache> {
        self.arrays.get(&serial).ok_or_else(|| error!(Usage, "the array is closed"))
    }

    /// Writes an array's dirty lines back, and flushes the drive. It fails if any write-back has
    /// failed since the last flush, even when this one then succeeds in writing that line.
    pub fn flush(&mut self, serial: u32) -> Result<()> {
        self.require_no_launch("flush")?;
        let written = self.write_lines(serial, true);
        written.and(self.array(serial)?.take_failed_write())
    }

    /// Writes an array's dirty lines back, if it is still open, for a read that passes it by.
    pub fn write_back(&mut self, serial: u32) -> Result<()> {
        let Some(cache) = self.arrays.get(&serial).filter(|cache| cache.may_be_dirty) else {
            return Ok(());
        };
        if !self.in_launch() {
            return self.write_lines(serial, false);
        }
        if cache.dirty_lines()? == 0 {
            return Ok(());
        }
        Err(error!(
            Usage,
            "cannot read bytes that a writable array has changed while its queues are in a launch"
        )
        .with_help("end the launch first"))
    }

    fn write_lines(&mut self, serial: u32, flush: bool) -> Result<()> {
        self.settle();
        let cache = self.array(serial)?;
        if !cache.is_writable() {
            return Ok(());
        }
        // Over a file that has changed, the lines would undo someone else's writes.
        if let Err(error) = cache.check_current()
            && cache.dirty_lines()? > 0
        {
            return Err(error);
        }
        let (slots, has_watchdog) =
            (cache.plan_write_back()?, self.queues.device().info().watchdog);
        let share = if has_watchdog { WATCHDOG_BYTES / cache.line_bytes() } else { cache.slots() };
        let part = |first| (serial, sys::NVM_SWEEP_WRITE_BACK, first..slots.min(first + share));
        let mut sweeps: Vec<_> = (0..slots).step_by(share as usize).map(part).collect();
        sweeps.extend(flush.then_some((serial, sys::NVM_SWEEP_FLUSH, 0..1)));
        self.open_launch(Vec::new(), true)?;
        self.end_with(None, &sweeps, None)?;
        let has_graphs = self.has_graphs();
        self.arrays.entry(serial).and_modify(|cache| cache.may_be_dirty = has_graphs);
        Ok(())
    }

    /// Flushes an array, and frees it even if that fails. The error then says how much was lost.
    /// During a launch it does neither.
    pub fn close_array(&mut self, serial: u32) -> Result<()> {
        if !self.arrays.contains_key(&serial) {
            return Ok(());
        }
        self.require_no_launch("close")?;
        let flushed = wait::uninterrupted(|| self.write_lines(serial, true));
        let cache = self.arrays.remove(&serial);
        let lost = flushed.is_err().then(|| cache.as_ref().map(Cache::dirty_lines)).flatten();
        self.unchecked
            .iter_mut()
            .zip(cache)
            .for_each(|(unchecked, cache)| unchecked.closed.push(cache));
        flushed.map_err(|error| {
            error.context(match lost {
                Some(Ok(1)) => "an array was closed with 1 dirty line, which is lost".into(),
                Some(Ok(lines @ 2..)) => {
                    format!("an array was closed with {lines} dirty lines, which are lost")
                }
                _ => "an array was closed, and its writes may be lost".into(),
            })
        })
    }

    /// Closes an array, now or after the launch, for a caller that cannot take a result.
    pub fn drop_array(&mut self, serial: u32) {
        match &mut self.launch {
            Some(launch) => launch.dropped.push(serial),
            None => self.close_array(serial).unwrap_or_else(report_loss),
        }
    }

    /// Ends an open launch and closes every array. Lost writes are reported before a failed launch.
    pub fn close(&mut self) -> Result<()> {
        let ended = if self.in_launch() { self.finish() } else { Ok(()) }.and(self.check());
        let serials: Vec<_> = self.arrays.keys().copied().collect();
        serials
            .into_iter()
            .map(|serial| self.close_array(serial))
            .fold(Ok(()), Result::and)
            .and(ended)
    }

    fn require_no_launch(&self, verb: &str) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "cannot {verb} an array while its queues are in a launch"));
        }
        Ok(())
    }
}

/// A destructor has no result to put this in, and lost writes must not go unreported.
fn report_loss(error: Error) {
    let _ = writeln!(io::stderr(), "nvm-gpu: error: {error}");
}

impl Drop for LaunchState {
    /// No kernel may outlive its queues or arrays.
    fn drop(&mut self) {
        // Each graph kept this, so they have all gone.
        self.unchecked.iter_mut().for_each(|unchecked| unchecked.graphs.clear());
        if self.in_launch() {
            let _ = self.finish();
        }
        let _ = self.check();
        self.close().unwrap_or_else(report_loss);
    }
}
