//! The batches in flight on one GPU and drive, from any number of tables, streams, threads and graphs.
//!
//! Queues are made when a batch first needs them, which a gather from a pinned table never does.

use std::{
    hint, mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Key, TableState,
    commands::Commands,
    faults::{Faults, Owner, RECORD_BYTES},
    kernels::Kernels,
    plan::{Pinned, Plan},
    recent::{self, HoldsQueues},
    records::TableRecords,
    row_cache::{ROW_CACHE, ROW_COPY, RowCache},
    scratch::{LaunchList, Scratch},
    work::{Operation, Work},
};
use crate::{
    Result,
    cuda::{Device, PinnedMemory, Stream, preload},
    engine::{
        access::pinner,
        array::ArrayCounts,
        coherence::{GraphWatch, WriteGuard},
        exit::{self, Unfinished},
        info::Info,
        source::Source,
        timeline::{Capture, Timeline},
    },
    file::{Access, PinnedView, Served, Version},
    nvme::{
        dma::{Guard, Length},
        volume::Selection,
    },
    queue::{GpuQueues, PROBE},
    wait::{self, Backoff},
};

/// Batches on this many streams run side by side. Further ones wait for their turn on the GPU.
const MOST_CHAINS: usize = 8;
/// This many batches may be in flight. The next waits for them.
const FAULT_RECORDS: u64 = 1024;

/// How to wait for a batch. Beside busy threads, one that spins for long loses whole time slices, while
/// one that sleeps is woken at once.
const WAIT: Backoff = Backoff { spin: Duration::from_micros(200), divisor: 64, ..Backoff::SPIN };

/// What a call does with its selection, and what must last for as long as that runs.
pub struct Call {
    pub operation: Operation,
    pub stream: Stream,
    /// Whether the stream is being captured into a graph.
    pub is_captured: bool,
    /// The files' version as the call began.
    pub version: Version,
    /// What the call may read in place.
    pub view: Option<PinnedView>,
    /// Keeps the caller's memory, unless the call is in a graph.
    pub _memory: Guard,
    pub write: Option<WriteGuard>,
}

/// A batch on a stream.
struct RunningBatch {
    owner: Owner,
    /// The offset of the batch's fault record.
    record: u64,
    _call: Call,
}

/// A batch in a CUDA graph, which may run at any time.
struct CapturedBatch {
    owner: Owner,
    record: PinnedMemory,
    watch: GraphWatch,
    _write: Option<WriteGuard>,
    _scratch: Scratch,
}

struct Batches {
    timeline: Timeline<RunningBatch, CapturedBatch>,
    /// The memory of each of the timeline's chains.
    scratch: Vec<Scratch>,
    commands: Option<Commands>,
    cache: Option<RowCache>,
    /// The thread that frees idle queues, if any were closed.
    closing: Option<JoinHandle<()>>,
    kernels: Kernels,
    faults: Faults,
    records: PinnedMemory,
    free_records: Vec<u64>,
    has_started: bool,
    tables: TableRecords,
    device: Arc<dyn Device>,
    source: Arc<Source>,
}

/// Runs the batches that have one key.
pub struct Runner {
    pub key: Key,
    batches: Mutex<Batches>,
}

impl Runner {
    pub fn new(key: Key, source: &Arc<Source>, device: &Arc<dyn Device>) -> Result<Arc<Self>> {
        let batches = Batches {
            timeline: Timeline::new(device),
            scratch: Vec::new(),
            commands: None,
            cache: None,
            closing: None,
            kernels: Kernels::new(device),
            faults: Faults::new(key.writes.then(|| source.coherence.failed_writes.clone())),
            records: PinnedMemory::new(&**device, Length(FAULT_RECORDS * RECORD_BYTES))?,
            free_records: (0..FAULT_RECORDS).map(|index| index * RECORD_BYTES).collect(),
            has_started: false,
            tables: TableRecords::default(),
            device: device.clone(),
            source: source.clone(),
        };
        source.note_in_place();
        let runner = Arc::new(Self { key, batches: Mutex::new(batches) });
        exit::register(&**device, Arc::downgrade(&runner) as _);
        Ok(runner)
    }

    pub fn device(&self) -> Result<Arc<dyn Device>> {
        Ok(wait::lock(&self.batches)?.device.clone())
    }

    pub fn info(&self) -> Result<Info> {
        let Batches { source, commands, cache, .. } = &*wait::lock(&self.batches)?;
        let mut info =
            source.info(commands.as_ref().map(|it| Info::of(source.storage(), &it.queues)));
        if cache.as_ref().is_some_and(|cache| cache.registration.is_unstable()) {
            info.warnings.push(
                "the cache is not in use, since another program could write the file unnoticed"
                    .into(),
            );
        }
        Ok(info)
    }

    pub fn cache_counts(&self) -> Result<ArrayCounts> {
        wait::lock(&self.batches)?
            .cache
            .as_ref()
            .map_or(Ok(ArrayCounts::default()), RowCache::counts)
    }

    /// The bytes of `table` that were read in place, and by command.
    pub fn served(&self, table: &TableState) -> Result<Served> {
        let counts = wait::lock(&self.batches)?.tables.counts(table)?;
        Ok(Served { cached: counts.page_cache, fetched: counts.drive })
    }

    /// Whether a graph may run one of the batches.
    pub fn has_graphs(&self) -> bool {
        self.batches.lock().timeline.has_graphs()
    }

    /// Makes the cache of `table` now, if it has not been made.
    pub fn make_cache(&self, table: &Arc<TableState>) -> Result<()> {
        wait::lock(&self.batches)?.ready_cache(table)
    }

    /// Lets go of the batches that have ended, unless another thread is at work here.
    pub fn retire(&self) {
        if let Some(mut batches) = self.batches.try_lock() {
            batches.retire();
        }
    }

    /// Puts a batch on the call's stream, or into the graph that the stream is capturing.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. The selection's integers and places must be the
    /// device's memory for as long as the call's `_memory` lives, or in a graph whenever that runs.
    pub unsafe fn start(
        self: &Arc<Self>,
        table: &Arc<TableState>,
        selection: &Selection,
        call: Call,
    ) -> Result<()> {
        let batches = &mut *wait::lock(&self.batches)?;
        let mut work = Work::new(call.operation, &table.rows, selection);
        let plan = Plan {
            operation: call.operation,
            is_ranges: work.ranges.is_some(),
            has_cache: self.key.cache_of.is_some(),
            pinned: match &call.view {
                None => Pinned::Never,
                Some(view) if view.has_all => Pinned::Wholly,
                Some(_) => Pinned::Partly,
            },
            is_captured: call.is_captured,
        };
        batches.retire();
        batches.ready_kernels(self.key, &plan)?;
        if plan.has_cache {
            batches.ready_cache(table)?;
        }
        if batches.free_records.is_empty() {
            batches.end()?;
        }
        work.batch.file = call.view.as_ref().map_or(0, |view| view.address);
        batches.tables.describe(&batches.device, table, &mut work.batch)?;
        if plan.has_commands() {
            // Only a software controller's queues are quick to make again.
            if batches.commands.is_none() && !batches.source.storage().volume()?.crosses_pcie() {
                recent::opened(Arc::downgrade(self) as _, batches.closing.is_some());
            }
            work.batch.zones = batches.ready_queues(self.key, table)?;
        }
        let signed = work.batch.indices.is_signed != 0;
        let owner = Owner { table: table.clone(), signed, ranges: work.ranges };
        if !call.is_captured {
            // SAFETY: the caller's promise.
            return unsafe { batches.launch(work, &plan, owner, call) };
        }
        let runner = self.clone();
        // SAFETY: the caller's promise, and the graph keeps this runner.
        unsafe {
            let capture = batches
                .timeline
                .begin_capture(call.stream, move || runner.release_destroyed_graphs())?;
            batches.capture(work, &plan, capture, owner, call)
        }
    }

    fn release_destroyed_graphs(&self) {
        let destroyed = self.batches.lock().take_destroyed_graphs();
        // Freeing their memory waits for the GPU, which must not happen under the lock.
        drop(destroyed);
    }

    /// Waits for the batches so far of the tables that `is_wanted` picks, and leaves their failures
    /// with those tables. It fails only if it is interrupted, which stops all batches on these queues.
    pub fn wait(&self, is_wanted: impl Fn(&Arc<TableState>) -> bool) -> Result<()> {
        let (start, mut next_check, mut last) = (Instant::now(), GpuQueues::HEALTH_INTERVAL, None);
        loop {
            let mut batches = wait::lock(&self.batches)?;
            let last = *last.get_or_insert(batches.timeline.last_serial());
            batches.retire();
            if !batches
                .timeline
                .running()
                .any(|(serial, batch)| serial <= last && is_wanted(&batch.owner.table))
            {
                let has_failed = batches.faults.waiting().any(&is_wanted)
                    || batches.active_queues().is_some_and(|queues| queues.check_file().is_err());
                return if has_failed { batches.end() } else { batches.rest() };
            }
            let queues = batches.active_queues();
            if start.elapsed() >= next_check {
                next_check = start.elapsed() + GpuQueues::HEALTH_INTERVAL;
                if queues.is_some_and(|queues| queues.check_health().is_err()) {
                    return batches.end();
                }
            }
            // Where no thread of ours needs the CPU, yielding would only give a busy one a time slice.
            let keeps_cpu = queues.is_none() && !batches.device.info().is_simulator();
            drop(batches);
            if let Err(error) = wait::check_interrupt() {
                let stop = || wait::lock(&self.batches).and_then(|mut batches| batches.end());
                return wait::interruptible(|| true, stop).and(Err(error));
            }
            match start.elapsed() {
                waited if keeps_cpu && waited < WAIT.spin => hint::spin_loop(),
                waited => WAIT.pause(waited),
            }
        }
    }

    /// Waits as [`Runner::wait`] does, and for the replays of those tables' graphs.
    pub fn check(&self, is_wanted: impl Fn(&Arc<TableState>) -> bool) -> Result<()> {
        self.wait(&is_wanted)?;
        self.release_destroyed_graphs();
        let mut batches = wait::lock(&self.batches)?;
        if batches.timeline.graphs().any(|captured| is_wanted(&captured.owner.table)) {
            batches.check_graphs()?;
        }
        Ok(())
    }
}

impl Unfinished for Runner {
    fn finish_at_exit(&self) -> Result<()> {
        let mut batches = self.batches.try_lock_for(exit::LOCK_TIMEOUT).ok_or_else(exit::in_use)?;
        if !batches.timeline.is_in_use() && batches.faults.waiting().next().is_none() {
            return Ok(());
        }
        if !batches.device.is_alive() {
            return if self.key.writes { Err(exit::context_is_gone()) } else { Ok(()) };
        }
        batches.end()?;
        // Linux writes a file's pages out by itself, and a drive's cache needs a flush.
        let storage = batches.source.storage();
        if self.key.writes && storage.file_sets().is_empty() { storage.flush() } else { Ok(()) }
    }
}

impl HoldsQueues for Runner {
    fn close_idle_queues(&self) -> bool {
        let Some(mut batches) = self.batches.try_lock() else { return false };
        batches.retire();
        let is_closing = batches.closing.as_ref().is_some_and(|thread| !thread.is_finished());
        if is_closing || batches.timeline.is_in_use() || batches.rest().is_err() {
            return false;
        }
        // Freeing waits for all running kernels, which the caller must not.
        let memory = (mem::take(&mut batches.scratch), batches.commands.take());
        batches.closing =
            thread::Builder::new().name("nvm-free".into()).spawn(|| drop(memory)).ok();
        true
    }
}

impl Batches {
    fn active_queues(&self) -> Option<&GpuQueues> {
        self.commands.as_ref().map(|commands| &commands.queues).filter(|queues| queues.is_active())
    }

    /// Whether a failure may have stopped or removed the queues, which only `end` repairs.
    fn needs_recovery(&self) -> bool {
        let is_removed = self.commands.as_ref().is_some_and(|commands| !commands.queues.is_live());
        is_removed || self.faults.waiting().next().is_some()
    }

    /// Loads the kernels of `plan`. Those of a first batch are compiled all at once, since some take a
    /// second each.
    fn ready_kernels(&mut self, key: Key, plan: &Plan) -> Result<()> {
        if !mem::replace(&mut self.has_started, true) {
            let mut programs: Vec<_> =
                Kernels::programs_for(plan).map(|it| (it, &[][..])).collect();
            if plan.has_cache {
                programs.extend([(&ROW_CACHE, &[][..]), (&ROW_COPY, &[])]);
            }
            if plan.has_commands() {
                programs.push((&PROBE, &[]));
                let defines = GpuQueues::defines_for(self.source.storage().volume()?);
                programs.extend(defines.map(|defines| (Commands::program(key), defines)));
            }
            preload(&*self.device, programs);
        }
        self.kernels.load_for(plan)
    }

    /// Makes the cache of `table` if need be, and checks that its file has not been rewritten.
    fn ready_cache(&mut self, table: &TableState) -> Result<()> {
        if let (None, Some(bytes)) = (&self.cache, table.cache_bytes) {
            self.cache = Some(RowCache::new(&self.source.coherence, &self.device, table, bytes)?);
        }
        self.check_cache()
    }

    fn check_cache(&self) -> Result<()> {
        self.cache.as_ref().map_or(Ok(()), |cache| cache.registration.check())
    }

    /// Readies the queues for a batch of `table`, and returns the address of their zone map.
    fn ready_queues(&mut self, key: Key, table: &Arc<TableState>) -> Result<u64> {
        if self.needs_recovery() && self.timeline.running().next().is_none() {
            self.end()?;
        }
        let open = || Commands::open(&self.source, &self.device, key);
        let commands = self.commands.take().map_or_else(open, Ok)?;
        let commands = self.commands.insert(commands);
        commands.queues.begin()?;
        self.faults.add_user(table);
        Ok(commands.access.zones)
    }

    /// # Safety
    /// As for [`Runner::start`].
    unsafe fn launch(
        &mut self,
        mut work: Work,
        plan: &Plan,
        owner: Owner,
        call: Call,
    ) -> Result<()> {
        let (stream, mut launches) = (call.stream, Vec::new());
        let chain = self.timeline.chain_for(stream, MOST_CHAINS);
        self.scratch.resize_with(self.scratch.len().max(chain + 1), Scratch::default);
        // SAFETY: the caller vouches for the stream.
        unsafe { self.timeline.order_after(chain, stream) }?;
        let record = self.free_records.pop().expect("`end` has freed them all");
        work.batch.fault = self.records.device_address() + record;
        let mut list =
            LaunchList { stream, scratch: &mut self.scratch[chain], launches: &mut launches };
        // SAFETY: the batch runs after the others that use this scratch memory, and the timeline keeps the
        // caller's memory until it has ended.
        unsafe {
            let started = self.kernels.launch(
                &work,
                plan,
                self.commands.as_ref(),
                self.cache.as_ref(),
                &mut list,
            );
            let batch = RunningBatch { owner, record, _call: call };
            started.and(self.timeline.push(chain, &[stream], launches, batch))
        }
    }

    /// # Safety
    /// As for [`Runner::start`].
    unsafe fn capture(
        &mut self,
        mut work: Work,
        plan: &Plan,
        capture: Capture,
        owner: Owner,
        call: Call,
    ) -> Result<()> {
        let Call { stream, version, view, write, .. } = call;
        let watch = self.source.coherence.watch(version, view)?;
        let record = PinnedMemory::new(&*self.device, Length(RECORD_BYTES))?;
        work.batch.fault = record.device_address();
        let mut scratch = Scratch::default();
        scratch.slots.is_exact = true;
        let mut list = LaunchList { stream, scratch: &mut scratch, launches: &mut Vec::new() };
        // SAFETY: the caller's promise, and the timeline keeps the batch's own memory until the graph has gone.
        unsafe {
            let started = self.kernels.launch(
                &work,
                plan,
                self.commands.as_ref(),
                self.cache.as_ref(),
                &mut list,
            );
            let batch = CapturedBatch { owner, record, watch, _write: write, _scratch: scratch };
            started.and(self.timeline.end_capture(capture, batch))
        }
    }

    /// Lets go of the batches that have ended.
    fn retire(&mut self) {
        self.timeline.retire(|batch, ran| {
            if let Err(error) = ran {
                self.faults.fail(&batch.owner.table, error);
            }
            self.faults.read(&self.records, batch.record, &batch.owner);
            self.free_records.push(batch.record);
        });
    }

    /// Lets the drive's threads sleep, if no kernel can need them.
    fn rest(&mut self) -> Result<()> {
        if self.timeline.is_in_use() {
            return Ok(());
        }
        if self.faults.waiting().next().is_some() {
            return self.end();
        }
        let paused = self.commands.as_mut().map_or(Ok(()), |commands| commands.queues.pause());
        self.faults.settle(self.source.storage(), paused)
    }

    /// Takes the batches of destroyed graphs, and gives their failures to their tables.
    fn take_destroyed_graphs(&mut self) -> Vec<CapturedBatch> {
        let destroyed = self.timeline.take_destroyed();
        if destroyed.is_empty() {
            return destroyed;
        }
        let version = self.source.storage().unverified_version();
        for CapturedBatch { owner, record, watch, .. } in &destroyed {
            self.faults.read(record, 0, owner);
            if let Err(error) = watch.check(&watch.renewed(version), self.cache.is_some()) {
                owner.table.failure.set(error, None);
            }
        }
        self.retire();
        // Resting fails only if it is interrupted.
        let _ = wait::uninterrupted(|| self.rest());
        destroyed
    }

    /// Waits for every replay, and gives the graphs' failures to their tables.
    fn read_graphs(&mut self) {
        let waited = self.timeline.wait_for_replays();
        for CapturedBatch { owner, record, .. } in self.timeline.graphs() {
            if let Err(error) = &waited {
                self.faults.fail(&owner.table, error.clone());
            }
            self.faults.read(record, 0, owner);
        }
    }

    /// Reads the graphs' failures, and readies the queues and the pins for further replays.
    fn check_graphs(&mut self) -> Result<()> {
        let coherence = self.source.coherence.clone();
        // Once this has withdrawn stale pins, the wait below makes sure that no replay reads them.
        let version = coherence.refresh_unverified()?;
        let renewed: Vec<_> = self.timeline.graphs().map(|it| it.watch.renewed(version)).collect();
        self.read_graphs();
        let (cached, has_cache) = (self.check_cache(), self.cache.is_some());
        for (CapturedBatch { owner, watch, .. }, renewed) in self.timeline.graphs().zip(renewed) {
            if let Err(error) = cached.clone().and(watch.check(&renewed, has_cache)) {
                owner.table.failure.set(error, None);
            }
            *watch = renewed;
            if let Some(warmer) = &coherence.warmer {
                let access =
                    Access::Rows { table: owner.table.rows.range(), count: 0, row_bytes: 0 };
                warmer.prepare(Some(pinner(&self.device)), &access, false)?;
            }
        }
        if self.needs_recovery() { self.end() } else { self.rest() }
    }

    /// Waits for all batches, ends the queues' launch, and gives its failure to the tables that it
    /// hit. It fails only if it is interrupted.
    fn end(&mut self) -> Result<()> {
        self.read_graphs();
        let (launches, batches) = self.timeline.drain();
        let launches = launches.into_iter();
        let ended = match self.commands.as_mut().filter(|commands| commands.queues.is_active()) {
            Some(commands) => commands.queues.end(launches.map(Ok).collect(), None).map(drop),
            None => launches.map(|mut launch| launch.wait().map(drop)).fold(Ok(()), Result::and),
        };
        for batch in &batches {
            self.faults.add_user(&batch.owner.table);
            self.faults.read(&self.records, batch.record, &batch.owner);
            self.free_records.push(batch.record);
        }
        let settled = self.faults.settle(self.source.storage(), ended);
        // The queues come back at the same addresses, so the graphs can be replayed.
        if let Some(commands) = self.commands.as_mut().filter(|_| self.timeline.has_graphs())
            && let Err(error) = wait::uninterrupted(|| commands.queues.begin())
        {
            for captured in self.timeline.graphs() {
                self.faults.fail(&captured.owner.table, error.clone());
            }
        }
        settled
    }
}

impl Drop for Batches {
    /// No kernel may outlive its queues or its memory. Every graph holds a reference to the runner, so none
    /// is left by now.
    fn drop(&mut self) {
        let _ = self.end();
        if let Some(thread) = self.closing.take() {
            let _ = thread.join();
        }
    }
}
