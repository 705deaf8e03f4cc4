//! The state behind a set of [`Queues`](crate::Queues): the open launch, the arrays and the buffers.

mod arrays;
mod line_lists;

use std::{
    any::Any,
    collections::BTreeMap,
    mem,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use self::line_lists::LineLists;
use super::{
    access::{ByteAccess, pinner},
    array::{
        cache::Cache,
        sweep::{Sweep, Sweeper},
    },
    coherence::{Coherence, GraphWatch, Write, WriteGuard, Writer, changed_under_graph},
    exit::{self, Unfinished},
    failure::{self, PendingFailure},
    source::{Launches, Source},
    timeline::{Capture, Timeline},
};
use crate::{
    Error, Result,
    cuda::{Launch, Stream},
    error,
    file::{Access, PinnedView, Stability, Version},
    queue::{GpuQueues, Outcome, Progress},
    wait,
};

/// What a launch keeps for its kernels.
#[derive(Default)]
struct Held {
    /// Kernels may name any buffer, so none is freed until they have ended.
    buffers: Vec<Arc<dyn Any + Send + Sync>>,
    _write: Option<WriteGuard>,
    view: Option<PinnedView>,
}

/// A launch in a CUDA graph.
struct CapturedLaunch {
    _held: Arc<Held>,
    watch: GraphWatch,
    /// Whether each replay begins by discarding the arrays' clean lines.
    discards: bool,
}

/// The time from `begin` to `end`.
#[derive(Default)]
struct OpenLaunch {
    /// The caller's streams, unless any is being captured.
    streams: Vec<Stream>,
    /// Each stream that is being captured.
    captures: Vec<(Capture, GraphWatch)>,
    waits: bool,
    version: Version,
    /// Our own kernels, which discard stale lines before the caller's kernels run.
    discards: Vec<Box<dyn Launch>>,
    held: Held,
    /// Arrays that were dropped during the launch, and are closed after it.
    dropped: Vec<u32>,
}

pub struct LaunchState {
    /// The unchecked launches. Each comes after the one before, so they are all in one chain.
    timeline: Timeline<Held, CapturedLaunch>,
    pub queues: GpuQueues,
    _access: ByteAccess,
    pub coherence: Arc<Coherence>,
    reads_in_place: bool,
    sweeper: Option<Sweeper>,
    /// The drive, if it is files to which the host's write-backs go by list.
    list_source: Option<Arc<Source>>,
    line_lists: Option<LineLists>,
    /// The open arrays, by their serial numbers, which are never reused.
    arrays: BTreeMap<u32, Cache>,
    /// Arrays that have been closed, but that a graph may name.
    closed_arrays: Vec<Cache>,
    last_serial: u32,
    buffers: Vec<Weak<dyn Any + Send + Sync>>,
    launch: Option<OpenLaunch>,
    /// Whether any launch has ended without a wait since the queues were last asked for a failure.
    has_unchecked: bool,
    /// The failure of an unchecked launch.
    failure: PendingFailure,
}

impl LaunchState {
    /// `may_pin` says whether the kernels may read pinned pages in place.
    pub fn new(
        mut queues: GpuQueues,
        coherence: Arc<Coherence>,
        may_pin: bool,
        has_pread: bool,
    ) -> Result<Self> {
        let pins = coherence.pins().filter(|_| may_pin);
        Ok(Self {
            _access: ByteAccess::new(&mut queues, pins, has_pread)?,
            reads_in_place: pins.is_some(),
            timeline: Timeline::new(queues.device()),
            queues,
            coherence,
            sweeper: None,
            list_source: None,
            line_lists: None,
            arrays: BTreeMap::new(),
            closed_arrays: Vec::new(),
            last_serial: 0,
            buffers: Vec::new(),
            launch: None,
            has_unchecked: false,
            failure: PendingFailure::default(),
        })
    }

    /// The state of a program's own queues on an open drive.
    pub fn of_source(queues: GpuQueues, source: &Arc<Source>, may_pin: bool) -> Result<Self> {
        let is_by_list = source.serves_by_list() && !queues.volume().crosses_pcie();
        let mut state = Self::new(queues, source.coherence.clone(), may_pin, true)?;
        state.list_source = is_by_list.then(|| source.clone());
        Ok(state)
    }

    /// Shares the state, and has it finish its work at exit.
    pub fn share(self) -> Arc<Mutex<Self>> {
        let (device, state) = (self.queues.device().clone(), Arc::new(Mutex::new(self)));
        exit::register(&*device, Arc::downgrade(&state) as _);
        state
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

    fn view(&self) -> Option<PinnedView> {
        self.coherence.pins().filter(|_| self.reads_in_place).map(|pins| pins.view(&(0..0)))
    }

    /// Keeps the failure of an unchecked launch. On a writable drive that may have cost a write.
    fn keep_failure(&self, error: Error) {
        let may_write = self.coherence.storage.is_writable();
        self.failure.set(error, Some(&*self.coherence.failed_writes).filter(|_| may_write));
    }

    /// Starts a launch of kernels on `streams`. It is an error if any array's file has been rewritten.
    ///
    /// With `own`, which must be this very state, the launch will not wait and may be captured.
    ///
    /// # Safety
    /// The streams must be live until `end`.
    pub unsafe fn begin(
        &mut self,
        streams: &[Stream],
        own: Option<Arc<Mutex<Self>>>,
    ) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "these queues are in a launch already")
                .with_help("kernels on two streams at once need two sets of queues"));
        }
        let mut failed = None;
        self.timeline.retire(|_, ran| failed = failed.take().or(ran.err()));
        if let Some(error) = failed {
            self.keep_failure(error);
        }
        let mut launch = self.prepare_launch(own.is_none())?;
        self.arrays.values().try_for_each(|cache| cache.registration.check())?;
        let mut captured = Vec::new();
        for &stream in streams {
            // SAFETY: the caller's promise.
            match unsafe { self.queues.device().check_stream(stream) }? {
                true => captured.push(stream),
                false => launch.streams.push(stream),
            }
        }
        for &stream in &captured {
            let own = own.clone().ok_or_else(|| {
                error!(Unsupported, "a launch that waits cannot be captured in a CUDA graph")
                    .with_help("launch without a check, and check the queues after the replays")
            })?;
            let watch = self.coherence.watch(launch.version, self.view())?;
            let release = move || {
                let destroyed = own.lock().timeline.take_destroyed();
                // Freeing their buffers waits for the GPU, which must not happen under the lock.
                drop(destroyed);
            };
            // SAFETY: the caller's promise, and `release` keeps this state.
            launch.captures.push((unsafe { self.timeline.begin_capture(stream, release) }?, watch));
            // During a capture, the other streams get no kernel.
            launch.streams.clear();
        }
        for &stream in &launch.streams {
            let chain = self.timeline.chain_for(stream, 1);
            // SAFETY: the caller's promise.
            unsafe { self.timeline.order_after(chain, stream) }?;
        }
        self.queues.begin()?;
        // SAFETY: the caller's promise.
        unsafe { self.discard_stale_lines(&mut launch, &captured) }?;
        self.launch = Some(launch);
        self.arrays.values_mut().for_each(|cache| cache.may_be_dirty = cache.is_writable());
        Ok(())
    }

    /// Takes what the kernels of a launch need, and asks for the files' version.
    fn prepare_launch(&self, waits: bool) -> Result<OpenLaunch> {
        let (storage, mut write) = (&self.coherence.storage, None);
        if storage.is_writable() {
            let all = 0..storage.bytes();
            let anything = Write {
                writer: Writer::Kernels,
                reach: all.clone(),
                bytes: all,
                is_replayed: false,
            };
            write = Some(self.coherence.begin_write(anything)?);
        }
        let version = self.coherence.refresh_unverified()?;
        let buffers = self.buffers.iter().filter_map(Weak::upgrade).collect();
        let held = Held { buffers, _write: write, view: self.view() };
        Ok(OpenLaunch { waits, version, held, ..OpenLaunch::default() })
    }

    /// Has the arrays that may have old lines forget them, before the kernels of `launch`. In a graph, they do
    /// so in every replay.
    ///
    /// # Safety
    /// The launch's streams and the `captured` ones must be live.
    unsafe fn discard_stale_lines(
        &self,
        launch: &mut OpenLaunch,
        captured: &[Stream],
    ) -> Result<()> {
        let Some(sweeper) = &self.sweeper else { return Ok(()) };
        for cache in self.arrays.values().filter(|cache| cache.registration.is_stale()) {
            for &stream in captured.iter().chain(launch.streams.first()) {
                // SAFETY: the caller's promise. An array is closed only after the launches so far have ended.
                launch.discards.push(unsafe { sweeper.enqueue(stream, &Sweep::discard(cache)) }?);
            }
            if captured.is_empty() {
                cache.registration.mark_fresh();
            }
        }
        if let [first, others @ ..] = &launch.streams[..]
            && !launch.discards.is_empty()
        {
            // SAFETY: the caller's promise.
            unsafe {
                let mut end = self.queues.device().mark(*first)?;
                others.iter().try_for_each(|&stream| end.precede(stream))?;
                launch.discards.push(end);
            }
        }
        Ok(())
    }

    /// Ends a caller's launch. If that waits, it also returns the failure of unchecked ones.
    pub fn finish(&mut self) -> Result<()> {
        let Some(mut launch) = self.launch.take_if(|launch| !launch.waits) else {
            let ended = self.end(None, None).map(drop);
            return self.failure.take().and(ended);
        };
        self.has_unchecked = true;
        let mut recorded = Ok(());
        if let Some(&stream) = launch.streams.first() {
            let chain = self.timeline.chain_for(stream, 1);
            // SAFETY: the caller of `begin` keeps its streams until now, and `begin` has ordered them.
            recorded =
                unsafe { self.timeline.push(chain, &launch.streams, launch.discards, launch.held) };
        } else {
            // Each graph's watch has a view of its own, which a check renews.
            launch.held.view = None;
            let (held, discards) = (Arc::new(launch.held), !launch.discards.is_empty());
            for (capture, watch) in launch.captures {
                let captured = CapturedLaunch { _held: held.clone(), watch, discards };
                // SAFETY: the caller of `begin` keeps its streams until now.
                recorded = recorded.and(unsafe { self.timeline.end_capture(capture, captured) });
            }
        }
        launch.dropped.into_iter().for_each(|serial| self.drop_array(serial));
        recorded
    }

    /// Opens a launch for our own kernels alone.
    fn begin_own(&mut self) -> Result<()> {
        let launch = self.prepare_launch(true)?;
        self.queues.begin()?;
        self.launch = Some(launch);
        Ok(())
    }

    /// Waits for the unchecked launches, and keeps their failure.
    fn settle(&mut self) {
        if self.has_unchecked
            && let Err(error) = self.begin_own().and_then(|()| self.end(None, None))
        {
            self.keep_failure(error);
        }
    }

    /// Waits for the unchecked launches, and returns their failure.
    pub fn check(&mut self) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "cannot check queues that are in a launch"));
        }
        let had_graphs = self.timeline.has_graphs();
        self.settle();
        self.failure.take()?;
        self.arrays.values().filter(|_| had_graphs).try_for_each(|cache| cache.registration.check())
    }

    /// Waits for the launch's streams, for `timed` if that is given, and for the prefetches that no
    /// thread waited for. It is an error if any request or access failed.
    pub fn end(
        &mut self,
        timed: Option<Result<Box<dyn Launch>>>,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let mut sweeps = Vec::new();
        for cache in self.arrays.values() {
            // A graph makes no call before its next replay, so its old lines must go now.
            if self.timeline.has_graphs() && cache.registration.is_stale() {
                cache.registration.mark_fresh();
                sweeps.push(Sweep::discard(cache));
            } else {
                sweeps.push(Sweep::drain(cache));
            }
        }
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
        let (unchecked, held) = self.timeline.drain();
        let mut work: Vec<_> =
            unchecked.into_iter().chain(launch.discards.drain(..)).map(Ok).collect();
        // SAFETY: the caller of `begin` keeps its streams until now.
        work.extend(
            timed.into_iter().chain(launch.streams.iter().map(|&it| unsafe { device.mark(it) })),
        );
        let renewed =
            self.timeline.graphs().map(|graph| graph.watch.renewed(launch.version)).collect();
        let replayed = self.timeline.wait_for_replays();
        // The sweeps have a stream of ours, since a flush has none of the caller's.
        let lease = (!sweeps.is_empty()).then(|| device.lease_stream()).transpose();
        let started = match &lease {
            // SAFETY: the stream is leased, and it and the arrays last until `work` has ended below.
            Ok(Some((stream, _))) => unsafe { self.sweep_after(&mut work, *stream, sweeps) },
            Ok(None) => Ok(()),
            Err(error) => Err(error.clone()),
        };
        let ended = self.queues.end(work, progress);
        // Every fault is taken, so that none is blamed on a later launch.
        let faults = self.arrays.values().map(Cache::take_fault).fold(Ok(()), Result::and);
        let (dropped, version) = (mem::take(&mut launch.dropped), launch.version);
        drop((launch, held));
        let readied = self.ready_for_replays(renewed, version);
        dropped.into_iter().for_each(|serial| self.drop_array(serial));
        let outcome = replayed.and(started).and(ended)?;
        faults.and(readied)?;
        self.pin_what_was_missed(&outcome).map(|()| outcome)
    }

    /// Puts `sweeps` on `stream` after all of `work`, and adds them to it.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device, and the arrays must outlive the work.
    unsafe fn sweep_after(
        &self,
        work: &mut Vec<Result<Box<dyn Launch>>>,
        stream: Stream,
        sweeps: &[Sweep],
    ) -> Result<()> {
        let sweeper = self.sweeper.as_ref().expect("it is loaded with the first array");
        // SAFETY: the caller's promise.
        unsafe {
            work.iter_mut().flatten().try_for_each(|earlier| earlier.precede(stream))?;
            work.extend(sweeps.iter().map(|sweep| sweeper.enqueue(stream, sweep)));
            work.push(self.queues.device().mark(stream));
        }
        Ok(())
    }

    /// After a launch that waited, at `version`: gives each graph its `renewed` watch, and readies the queues
    /// for further replays. It is an error if the earlier replays may have read old bytes.
    fn ready_for_replays(&mut self, renewed: Vec<GraphWatch>, version: Version) -> Result<()> {
        self.has_unchecked = self.timeline.has_graphs();
        if !self.has_unchecked {
            self.closed_arrays.clear();
            return Ok(());
        }
        let (storage, has_arrays) = (&self.coherence.storage, !self.arrays.is_empty());
        let has_other_writer = !storage.is_writable() && version.stability != Stability::Stable;
        let mut checked = Ok(());
        for (graph, renewed) in self.timeline.graphs().zip(renewed) {
            let keeps_lines = has_arrays && !graph.discards;
            checked = checked.and(graph.watch.check(&renewed, keeps_lines));
            if keeps_lines && has_other_writer {
                let error = changed_under_graph(storage.name());
                checked = checked.and(Err(
                    error.with_help("capture the graph again, or close the file's writer")
                ));
            }
            graph.watch = renewed;
        }
        wait::uninterrupted(|| self.queues.begin()).and(checked)
    }

    /// Starts to pin the bytes that kernels would have read in place.
    fn pin_what_was_missed(&self, outcome: &Outcome) -> Result<()> {
        let (Some(warmer), (start, end @ 1..)) = (&self.coherence.warmer, outcome.unpinned) else {
            return Ok(());
        };
        let table = start..end.min(self.coherence.storage.bytes());
        let access = Access::Rows { table, count: outcome.commands, row_bytes: 0 };
        warmer.prepare(Some(pinner(self.queues.device())), &access, false)
    }
}

/// Endings.
impl LaunchState {
    /// Ends an open launch and closes every array. Lost writes are reported before a failed launch.
    pub fn close(&mut self) -> Result<()> {
        let ended = if self.in_launch() { self.finish() } else { Ok(()) }.and(self.check());
        let serials: Vec<_> = self.arrays.keys().copied().collect();
        let closed = serials.into_iter().map(|serial| self.close_array(serial));
        closed.fold(Ok(()), Result::and).and(ended)
    }

    /// Ends an open launch and waits for the unchecked ones, for a caller that cannot take a result.
    fn settle_all(&mut self) {
        if self.in_launch()
            && let Err(error) = self.finish()
        {
            self.keep_failure(error);
        }
        self.settle();
    }
}

impl Launches for Mutex<LaunchState> {
    fn settle(&self) -> Result<()> {
        let mut state = wait::lock(self)?;
        // An open launch is its own thread's to end.
        if !state.in_launch() {
            state.settle();
        }
        Ok(())
    }
}

impl Unfinished for Mutex<LaunchState> {
    fn finish_at_exit(&self) -> Result<()> {
        let mut state = self.try_lock_for(exit::LOCK_TIMEOUT).ok_or_else(exit::in_use)?;
        let dirty: Vec<u32> = state
            .arrays
            .iter()
            .filter(|(_, it)| it.may_be_dirty)
            .map(|(&serial, _)| serial)
            .collect();
        let may_be_writing =
            state.coherence.storage.is_writable() && (state.has_unchecked || state.in_launch());
        if dirty.is_empty() && !may_be_writing && !state.has_unchecked {
            return Ok(());
        }
        if !state.queues.device().is_alive() {
            return if may_be_writing || !dirty.is_empty() {
                Err(exit::context_is_gone())
            } else {
                Ok(())
            };
        }
        state.settle_all();
        for serial in dirty {
            if let Err(error) = state.flush_for_good(serial, "an array was left at exit") {
                failure::print(&error);
                // The array's loss has been reported, and must not be reported again.
                let lost = state.arrays.remove(&serial);
                state.closed_arrays.extend(lost);
            }
        }
        Ok(())
    }
}

impl Drop for LaunchState {
    /// No kernel may outlive its queues or arrays. Every graph holds a reference to this state, so none is
    /// left by now.
    fn drop(&mut self) {
        drop(self.timeline.take_destroyed());
        self.settle_all();
        let serials: Vec<_> = self.arrays.keys().copied().collect();
        serials.into_iter().for_each(|serial| self.drop_array(serial));
    }
}
