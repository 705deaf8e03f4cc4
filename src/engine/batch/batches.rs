//! The state of a runner: its batches on streams and in graphs, and all that they use.
//!
//! Queues or lists are made when a batch first needs them, which a gather from a pinned table may never do.

use std::{
    mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Key, TableState,
    commands::Commands,
    division::{Division, Trial, Way},
    faults::{Faults, Owner, RECORD_BYTES},
    kernels::{Cache, Kernels},
    lists::Lists,
    plan::{Pinned, Plan},
    records::TableRecords,
    row_cache::{ROW_CACHE, ROW_COPY, RowCache},
    scratch::{LaunchList, Scratch},
    slot_cache::{SLOT_CACHE, SlotCache},
    transport::Transport,
    work::{Operation, Work},
};
use crate::{
    Result,
    cuda::{Device, Launch, PinnedMemory, Stream, preload},
    engine::{
        access::pinner,
        coherence::{GraphWatch, WriteGuard},
        source::Source,
        timeline::{Capture, Timeline},
    },
    file::{Access, ListServer, PinnedView, Version},
    nvme::{
        dma::{Guard, Length},
        spec::PAGE,
    },
    queue::{GpuQueues, PROBE},
    wait,
};

/// Batches on this many streams run side by side. Further ones wait for their turn on the GPU.
const MOST_CHAINS: usize = 8;
/// This many batches may be in flight. The next waits for them.
const FAULT_RECORDS: u64 = 1024;
/// The most pages that are asked about, to guess whether a batch will need the disk.
const MOST_SAMPLES: u64 = 8;
/// A sample takes as long as this many bytes of a batch do.
const BYTES_PER_SAMPLE: u64 = 256 << 10;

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
    pub memory: Arc<Guard>,
    pub write: Option<WriteGuard>,
    /// A limit on the bytes that the call moves, if the caller knows a lower limit than the selection shows.
    pub most_bytes: Option<u64>,
}

/// A batch on a stream.
pub struct RunningBatch {
    pub owner: Owner,
    /// The offset of the batch's fault record.
    record: u64,
    /// If the batch is timed: what for, and the launches that count.
    trial: Option<(Trial, Vec<Box<dyn Launch>>)>,
    _call: Call,
}

/// A batch in a CUDA graph, which may run at any time.
pub struct CapturedBatch {
    pub owner: Owner,
    record: PinnedMemory,
    watch: GraphWatch,
    _write: Option<WriteGuard>,
    /// The batches of one graph and stream run in turn, and so share this memory.
    scratch: Arc<Mutex<Scratch>>,
}

pub struct Batches {
    key: Key,
    pub timeline: Timeline<RunningBatch, CapturedBatch>,
    /// The memory of each of the timeline's chains.
    scratch: Vec<Scratch>,
    transport: Option<Transport>,
    division: Division,
    pub cache: Option<Cache>,
    /// The thread that frees an idle transport, if one was closed.
    closing: Option<JoinHandle<()>>,
    kernels: Kernels,
    pub faults: Faults,
    records: PinnedMemory,
    free_records: Vec<u64>,
    has_started: bool,
    pub tables: TableRecords,
    pub device: Arc<dyn Device>,
    pub source: Arc<Source>,
}

impl Batches {
    pub fn new(key: Key, source: &Arc<Source>, device: &Arc<dyn Device>) -> Result<Self> {
        // What a list misses is read by the page.
        let block_bytes = if key.is_by_list() { PAGE } else { source.storage().block_bytes() };
        Ok(Self {
            key,
            timeline: Timeline::new(device),
            scratch: Vec::new(),
            transport: None,
            division: Division::default(),
            cache: None,
            closing: None,
            kernels: Kernels::new(device, block_bytes),
            faults: Faults::new(key.writes.then(|| source.coherence.failed_writes.clone())),
            records: PinnedMemory::new(&**device, Length(FAULT_RECORDS * RECORD_BYTES))?,
            free_records: (0..FAULT_RECORDS).map(|index| index * RECORD_BYTES).collect(),
            has_started: false,
            tables: TableRecords::default(),
            device: device.clone(),
            source: source.clone(),
        })
    }

    pub fn queues(&self) -> Option<&GpuQueues> {
        match &self.transport {
            Some(Transport::Commands(commands)) => Some(&commands.queues),
            _ => None,
        }
    }

    fn queues_mut(&mut self) -> Option<&mut GpuQueues> {
        match &mut self.transport {
            Some(Transport::Commands(commands)) => Some(&mut commands.queues),
            _ => None,
        }
    }

    pub fn active_queues(&self) -> Option<&GpuQueues> {
        self.queues().filter(|queues| queues.is_active())
    }

    pub fn list_server(&self) -> Option<&Arc<ListServer>> {
        match &self.transport {
            Some(Transport::Lists(lists)) => Some(&lists.server),
            _ => None,
        }
    }

    /// Whether a failure may have stopped or removed the queues, which only `end` repairs.
    fn needs_recovery(&self) -> bool {
        self.queues().is_some_and(|queues| !queues.is_live())
            || self.faults.waiting().next().is_some()
    }

    /// Whether `work` is likely to need a disk.
    fn expects_disk(&mut self, work: &Work) -> bool {
        let Some(files) = self.source.storage().files().filter(|_| self.key.is_by_list()) else {
            return true;
        };
        let samples = (work.most_bytes / BYTES_PER_SAMPLE).clamp(1, MOST_SAMPLES) as u32;
        let has_missed = match &mut self.transport {
            Some(Transport::Lists(lists)) => lists.has_missed_lately(),
            _ => false,
        };
        has_missed || !files.seems_cached(&work.rows.range(), samples)
    }

    /// The plan for `work` on `table`, and its trial if it is to be timed.
    pub fn plan(&mut self, table: &TableState, work: &Work, call: &Call) -> (Plan, Option<Trial>) {
        let pinned = match &call.view {
            Some(view) if view.has_all => Pinned::Wholly,
            Some(view) if view.has_any || call.is_captured => Pinned::Partly,
            _ => Pinned::Never,
        };
        let may_need_disk = call.operation != Operation::Evict && pinned != Pinned::Wholly;
        let mut plan = Plan {
            operation: call.operation,
            is_ranges: work.ranges.is_some() || self.key.has_slots,
            has_cache: self.key.cache_of.is_some() && !self.key.has_slots,
            pinned,
            is_captured: call.is_captured,
            by_list: self.key.is_by_list(),
            expects_disk: may_need_disk && self.expects_disk(work),
            has_small_rows: work.rows.row_bytes < self.kernels.block_bytes,
            is_divided: false,
        };
        // A GPU with a display would end a divided batch's one long kernel.
        if !plan.may_divide() || self.device.info().watchdog {
            return (plan, None);
        }
        let (rows, row_bytes) = (work.batch.count, work.rows.row_bytes);
        let (way, trial) = self.division.choose(table.id, rows, row_bytes, !plan.is_captured);
        match way {
            Way::InPlace => {}
            Way::Divided => plan.is_divided = true,
            Way::Listed => plan.pinned = Pinned::Never,
        }
        (plan, trial)
    }

    /// Whether `plan` needs a transport to be made that is quick to make again, and if so, whether one has
    /// been closed before.
    pub fn opens_light_transport(&self, plan: &Plan) -> Result<Option<bool>> {
        if self.transport.is_some() || !plan.asks_drive() {
            return Ok(None);
        }
        let is_light = plan.by_list || !self.source.storage().volume()?.crosses_pcie();
        Ok(is_light.then_some(self.closing.is_some()))
    }

    /// Makes all that `plan` needs, and gives `work` its addresses.
    pub fn ready(&mut self, table: &Arc<TableState>, plan: &Plan, work: &mut Work) -> Result<()> {
        self.ready_kernels(plan)?;
        if self.key.cache_of.is_some() {
            self.ready_cache(table)?;
        }
        if self.free_records.is_empty() {
            self.end()?;
        }
        self.tables.describe(&self.device, table, &mut work.batch)?;
        if plan.asks_drive() {
            work.batch.zones = self.ready_transport(table)?;
        }
        Ok(())
    }

    /// Loads the kernels of `plan`. Those of a first batch are compiled all at once, since some take a
    /// second each.
    fn ready_kernels(&mut self, plan: &Plan) -> Result<()> {
        if !mem::replace(&mut self.has_started, true) {
            let mut programs: Vec<_> =
                Kernels::programs_for(plan).map(|it| (it, &[][..])).collect();
            if plan.has_cache {
                programs.extend([(&ROW_CACHE, &[][..]), (&ROW_COPY, &[])]);
            }
            if self.key.has_slots {
                programs.push((&SLOT_CACHE, &[]));
            }
            if plan.by_list && (plan.asks_drive() || plan.may_divide()) {
                programs.push((Lists::program(self.key.writes), &[]));
            } else if plan.asks_drive() {
                programs.push((&PROBE, &[]));
                let defines = GpuQueues::defines_for(self.source.storage().volume()?);
                programs.extend(defines.map(|defines| (Commands::program(self.key), defines)));
            }
            preload(&*self.device, programs);
        }
        self.kernels.load_for(plan)
    }

    /// Makes the cache of `table` if need be, and checks that its file has not been rewritten.
    pub fn ready_cache(&mut self, table: &TableState) -> Result<()> {
        if let (None, Some(bytes)) = (&self.cache, table.cache_bytes) {
            let (coherence, device) = (&self.source.coherence, &self.device);
            self.cache = Some(if self.key.has_slots {
                Cache::Slots(SlotCache::new(coherence, device, table)?.into())
            } else {
                Cache::Rows(RowCache::new(coherence, device, table, bytes)?)
            });
        }
        self.check_cache()
    }

    fn check_cache(&self) -> Result<()> {
        self.cache.as_ref().map_or(Ok(()), |cache| cache.registration().check())
    }

    /// Readies the transport for a batch of `table`, and returns the address of its zone map.
    fn ready_transport(&mut self, table: &Arc<TableState>) -> Result<u64> {
        if self.needs_recovery() && self.timeline.running().next().is_none() {
            self.end()?;
        }
        let open = || Transport::open(&self.source, &self.device, self.key, &self.faults.of_lists);
        let transport = self.transport.take().map_or_else(open, Ok)?;
        let transport = self.transport.insert(transport);
        if let Transport::Commands(commands) = transport {
            commands.queues.begin()?;
        }
        self.faults.add_user(table);
        Ok(transport.zones())
    }

    /// Frees the transport and the scratch memory unless they are in use, and returns whether they are gone.
    pub fn close_idle_transport(&mut self) -> bool {
        self.retire();
        let is_closing = self.closing.as_ref().is_some_and(|thread| !thread.is_finished());
        // Later writes must go on waiting for a stuck list.
        let is_stuck = self.list_server().is_some_and(|server| server.has_stuck_lists());
        if is_closing || is_stuck || self.timeline.is_in_use() || self.rest().is_err() {
            return false;
        }
        // Freeing waits for all running kernels, which the caller must not.
        let memory = (mem::take(&mut self.scratch), self.transport.take());
        self.closing = thread::Builder::new().name("nvm-free".into()).spawn(|| drop(memory)).ok();
        true
    }

    /// Puts a batch on the call's stream, after `ready`.
    ///
    /// # Safety
    /// The stream must be a live stream of the device, and the call must keep all that `work` names.
    pub unsafe fn launch(
        &mut self,
        mut work: Work,
        (plan, trial): (&Plan, Option<Trial>),
        owner: Owner,
        call: Call,
    ) -> Result<()> {
        let (stream, waited) = match &mut self.cache {
            Some(Cache::Slots(cache)) => {
                // SAFETY: the caller's promise.
                unsafe { cache.order(call.operation, call.stream, &call.memory) }?
            }
            _ => (call.stream, None),
        };
        // The calls on a table's slots run one after another.
        let chain =
            self.timeline.chain_for(stream, if self.key.has_slots { 1 } else { MOST_CHAINS });
        self.scratch.resize_with(self.scratch.len().max(chain + 1), Scratch::default);
        // SAFETY: the caller vouches for the stream.
        unsafe { self.timeline.order_after(chain, stream) }?;
        let record = self.free_records.pop().expect("`end` has freed them all");
        work.batch.fault = self.records.device_address() + record;
        let mut list = LaunchList::new(stream, &mut self.scratch[chain], trial.is_some());
        list.launches.extend(waited);
        let (transport, cache) = (self.transport.as_ref(), self.cache.as_ref());
        // SAFETY: the batch runs after the others that use this scratch memory, and the timeline keeps the
        // caller's memory until it has ended.
        unsafe {
            let started = self.kernels.launch(&work, plan, transport, cache, &mut list);
            let batch = RunningBatch { owner, record, trial: trial.zip(list.timed), _call: call };
            started.and(self.timeline.push(chain, &[stream], list.launches, batch))
        }
    }

    /// Puts a batch into the graph of `capture`, after `ready`.
    ///
    /// # Safety
    /// The stream must be a live stream of the device, and all that `work` names must be allocated whenever
    /// the graph runs.
    pub unsafe fn capture(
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
        let scratch =
            self.timeline.before(&capture).map(|it| it.scratch.clone()).unwrap_or_default();
        let mut memory = scratch.lock();
        let mut list = LaunchList::new(stream, &mut memory, false);
        let (transport, cache) = (self.transport.as_ref(), self.cache.as_ref());
        // SAFETY: the caller's promise, and the timeline keeps the batch's own memory until the graph has gone.
        unsafe {
            let started = self.kernels.launch(&work, plan, transport, cache, &mut list);
            drop(list);
            drop(memory);
            let batch = CapturedBatch { owner, record, watch, _write: write, scratch };
            started.and(self.timeline.end_capture(capture, batch))
        }
    }

    /// Lets go of the batches that have ended.
    pub fn retire(&mut self) {
        self.timeline.retire(|batch, ran| {
            if let Err(error) = ran {
                self.faults.fail(&batch.owner.table, error);
            }
            self.faults.read(&self.records, batch.record, &batch.owner);
            self.free_records.push(batch.record);
            if let Some((trial, mut launches)) = batch.trial {
                let times = launches.iter_mut().map(|launch| launch.poll().ok().flatten());
                if let Some(time) = times.sum::<Option<Duration>>() {
                    self.division.record(trial, time);
                }
            }
        });
    }

    /// Lets the drive's threads sleep, if no kernel can need them.
    pub fn rest(&mut self) -> Result<()> {
        if self.timeline.is_in_use() {
            return Ok(());
        }
        if self.faults.waiting().next().is_some() {
            return self.end();
        }
        let paused = self.queues_mut().map_or(Ok(()), GpuQueues::pause);
        self.faults.settle(self.source.storage(), paused)
    }

    /// Takes the batches of destroyed graphs, and gives their failures to their tables.
    pub fn take_destroyed_graphs(&mut self) -> Vec<CapturedBatch> {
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
    pub fn check_graphs(&mut self) -> Result<()> {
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
    pub fn end(&mut self) -> Result<()> {
        self.read_graphs();
        let (launches, batches) = self.timeline.drain();
        let launches = launches.into_iter();
        let ended = match &mut self.transport {
            Some(Transport::Commands(commands)) if commands.queues.is_active() => {
                commands.queues.end(launches.map(Ok).collect(), None).map(drop)
            }
            Some(Transport::Lists(lists)) => lists.supervise(launches.collect()),
            _ => launches.map(|mut launch| launch.wait().map(drop)).fold(Ok(()), Result::and),
        };
        for batch in &batches {
            self.faults.add_user(&batch.owner.table);
            self.faults.read(&self.records, batch.record, &batch.owner);
            self.free_records.push(batch.record);
        }
        let settled = self.faults.settle(self.source.storage(), ended);
        // The queues come back at the same addresses, so the graphs can be replayed.
        if self.timeline.has_graphs()
            && let Some(queues) = self.queues_mut()
            && let Err(error) = wait::uninterrupted(|| queues.begin())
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
