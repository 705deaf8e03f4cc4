//! Gathers in flight on one GPU and drive, from any number of tables, streams, threads and graphs.
//!
//! Queues are made when a gather first needs them, which one from a pinned table never does.

use std::{
    collections::VecDeque,
    hint, mem,
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Key, TableState,
    commands::Commands,
    faults::{Faults, Owner, RECORD_BYTES},
    kernels::Kernels,
    lineup::{Lineup, Scratch},
    recent::{self, HoldsQueues},
    records::TableRecords,
    row_cache::{ROW_CACHE, ROW_COPY, RowCache},
    work::{Operation, Work},
};
use crate::{
    Result,
    cuda::{Device, Launch, PinnedMemory, Stream, preload},
    engine::{
        ArrayCounts, Info,
        pins::{Demand, View, changed_under_graph},
        range_lock::Writing,
        source::Source,
    },
    nvme::{
        dma::{Guard, Length},
        volume::Selection,
    },
    queue::{GpuQueues, PROBE},
    wait::{self, Backoff},
};

/// Gathers on this many streams run side by side. Further ones wait for their turn on the GPU.
const MOST_LANES: usize = 8;
/// This many gathers may be in flight. The next waits for them.
const FAULT_RECORDS: u64 = 1024;

/// Beside busy threads, one that spins for long loses whole time slices, and one that sleeps is woken
/// at once.
const WAIT: Backoff = Backoff { spin: Duration::from_micros(200), divisor: 64, ..Backoff::SPIN };

/// What a call does with its selection, and what must last for as long as that runs.
pub struct Call {
    pub operation: Operation,
    pub stream: Stream,
    /// Whether the stream is being captured into a graph.
    pub is_captured: bool,
    /// What it may read in place.
    pub view: Option<View>,
    /// Keeps the caller's memory, unless it is in a graph.
    pub _memory: Guard,
    pub writing: Option<Writing>,
}

/// One call's work.
struct Gather {
    /// Counts the gatherer's gathers from 1.
    serial: u64,
    owner: Owner,
    /// The last ends after the others.
    launches: Vec<Box<dyn Launch>>,
    /// The offset of its fault record.
    record: u64,
    _call: Call,
}

/// Gathers that run one after another, and so share their scratch memory.
#[derive(Default)]
struct Lane {
    running: VecDeque<Gather>,
    stream: Stream,
    scratch: Scratch,
}

/// A gather in a CUDA graph, which may run at any time.
struct Captured {
    graph: Weak<()>,
    owner: Owner,
    record: PinnedMemory,
    view: Option<View>,
    _writing: Option<Writing>,
    scratch: Scratch,
}

struct State {
    lanes: Vec<Lane>,
    captured: Vec<Captured>,
    commands: Option<Commands>,
    cache: Option<RowCache>,
    /// The thread that frees idle queues, if any were closed.
    closing: Option<JoinHandle<()>>,
    kernels: Kernels,
    faults: Faults,
    records: PinnedMemory,
    free_records: Vec<u64>,
    last_serial: u64,
    tables: TableRecords,
    device: Arc<dyn Device>,
    source: Arc<Source>,
}

pub struct Gatherer {
    pub key: Key,
    state: Mutex<State>,
}

impl Gatherer {
    pub fn new(key: Key, source: &Arc<Source>, device: &Arc<dyn Device>) -> Result<Self> {
        let (lanes, captured, commands, closing, faults, last_serial, tables) = Default::default();
        let state = State {
            kernels: Kernels::new(device),
            records: PinnedMemory::new(&**device, Length(FAULT_RECORDS * RECORD_BYTES))?,
            free_records: (0..FAULT_RECORDS).map(|index| index * RECORD_BYTES).collect(),
            device: device.clone(),
            source: source.clone(),
            lanes,
            captured,
            commands,
            cache: None,
            closing,
            faults,
            last_serial,
            tables,
        };
        source.note_in_place();
        Ok(Self { key, state: Mutex::new(state) })
    }

    pub fn device(&self) -> Result<Arc<dyn Device>> {
        Ok(wait::lock(&self.state)?.device.clone())
    }

    pub fn info(&self) -> Result<Info> {
        let state = wait::lock(&self.state)?;
        Ok(state.source.info(state.commands.as_ref().map(|commands| Info::of(&commands.queues))))
    }

    pub fn cache_counts(&self) -> Result<ArrayCounts> {
        wait::lock(&self.state)?.cache.as_ref().map_or(Ok(ArrayCounts::default()), RowCache::counts)
    }

    /// The bytes that the cache, the page cache and the drive have served to `table`.
    pub fn served(&self, table: &TableState) -> Result<[u64; 3]> {
        let counts = wait::lock(&self.state)?.tables.counts(table)?;
        Ok([counts.gpu_cache, counts.page_cache, counts.drive])
    }

    /// Whether a graph may run one of its gathers, as far as the last check could tell.
    pub fn has_graphs(&self) -> bool {
        !self.state.lock().captured.is_empty()
    }

    /// Makes the cache of `table` now, if it has not been made.
    pub fn make_cache(&self, table: &Arc<TableState>) -> Result<()> {
        wait::lock(&self.state)?.ready_cache(table)
    }

    /// Lets go of the gathers that have ended, unless another thread is at work here.
    pub fn retire(&self) {
        self.state.try_lock().iter_mut().for_each(|state| state.retire());
    }

    /// Puts a gather on the call's stream, or into the graph that it is capturing.
    ///
    /// # Safety
    /// That must be a live stream of the device. The selection's integers and places must be the device's
    /// memory for as long as the call's `memory` lives, or in a graph whenever that runs.
    pub unsafe fn start(
        self: &Arc<Self>,
        table: &Arc<TableState>,
        selection: &Selection,
        call: Call,
    ) -> Result<()> {
        let (state, mut work) =
            (&mut *wait::lock(&self.state)?, Work::new(call.operation, &table.rows, selection));
        state.retire();
        let is_pinned =
            work.ranges.is_none() && call.view.as_ref().is_some_and(|view| view.has_all);
        let needs_queues = (!is_pinned || call.is_captured) && call.operation != Operation::Evict;
        if state.last_serial == 0 && state.captured.is_empty() {
            state.preload(self.key, &work, needs_queues);
        }
        state.kernels.load_for(&work)?;
        if self.key.cache_of.is_some() {
            state.ready_cache(table)?;
        }
        if state.free_records.is_empty() {
            state.end()?;
        }
        work.batch.file = call.view.as_ref().map_or(0, |view| view.address);
        state.tables.describe(&state.device, table, &mut work.batch)?;
        if needs_queues {
            // Only a software controller's queues are quick to make again.
            if state.commands.is_none() && !state.source.volume.crosses_pcie() {
                recent::opened(Arc::downgrade(self) as _, state.closing.is_some());
            }
            work.batch.zones = state.ready_queues(self.key, table)?;
        }
        let signed = work.batch.indices.is_signed != 0;
        let owner = Owner { table: table.clone(), signed, ranges: work.ranges };
        // SAFETY: the caller's promise.
        unsafe {
            if call.is_captured {
                let graph = Arc::new(());
                let alive = Arc::downgrade(&graph);
                state.device.keep_with_graph(call.stream, Box::new((graph, self.clone())))?;
                return state.capture(work, alive, owner, call);
            }
            state.launch(work, needs_queues, owner, call)
        }
    }

    /// Waits for the gathers so far of the tables that `is_wanted` picks, and leaves their failures
    /// with those tables. It fails only if it is interrupted, which stops all gathers on these queues.
    pub fn wait(&self, is_wanted: impl Fn(&Arc<TableState>) -> bool) -> Result<()> {
        let (start, mut next_check, mut last) = (Instant::now(), GpuQueues::HEALTH_INTERVAL, None);
        loop {
            let mut state = wait::lock(&self.state)?;
            let last = *last.get_or_insert(state.last_serial);
            state.retire();
            if !state
                .running()
                .any(|gather| gather.serial <= last && is_wanted(&gather.owner.table))
            {
                let is_stale =
                    |it: &Commands| it.queues.is_active() && it.queues.check_file().is_err();
                let has_failed =
                    state.faults.waiting().any(&is_wanted) || state.commands.iter().any(is_stale);
                return if has_failed { state.end() } else { state.rest() };
            }
            let queues = state
                .commands
                .as_ref()
                .map(|commands| &commands.queues)
                .filter(|it| it.is_active());
            if start.elapsed() >= next_check {
                next_check = start.elapsed() + GpuQueues::HEALTH_INTERVAL;
                if queues.is_some_and(|queues| queues.check_health().is_err()) {
                    return state.end();
                }
            }
            // Where no thread of ours needs the CPU, yielding would only give a busy one a time slice.
            let keeps_cpu = queues.is_none() && !state.device.info().is_simulator();
            drop(state);
            if let Err(error) = wait::check_interrupt() {
                let stop = || wait::lock(&self.state).and_then(|mut state| state.end());
                return wait::interruptible(|| true, stop).and(Err(error));
            }
            match start.elapsed() {
                waited if keeps_cpu && waited < WAIT.spin => hint::spin_loop(),
                waited => WAIT.pause(waited),
            }
        }
    }

    /// The same, and for the replays of their graphs.
    pub fn check(&self, is_wanted: impl Fn(&Arc<TableState>) -> bool) -> Result<()> {
        self.wait(&is_wanted)?;
        let mut state = wait::lock(&self.state)?;
        if state.captured.iter().any(|captured| is_wanted(&captured.owner.table)) {
            state.check_graphs()?;
        }
        Ok(())
    }
}

impl HoldsQueues for Gatherer {
    fn close_idle_queues(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        state.retire();
        let is_closing = state.closing.as_ref().is_some_and(|thread| !thread.is_finished());
        if is_closing || state.is_in_use() || state.rest().is_err() {
            return false;
        }
        // Freeing waits for all running kernels, which the caller must not.
        let memory = (mem::take(&mut state.lanes), state.commands.take());
        state.closing = thread::Builder::new().name("nvm-free".into()).spawn(|| drop(memory)).ok();
        true
    }
}

impl State {
    fn running(&self) -> impl Iterator<Item = &Gather> {
        self.lanes.iter().flat_map(|lane| &lane.running)
    }

    /// Whether a gather is running, or a graph may start one.
    fn is_in_use(&self) -> bool {
        self.running().next().is_some() || !self.captured.is_empty()
    }

    /// Whether a failure may have stopped or removed the queues, which only `end` repairs.
    fn needs_recovery(&self) -> bool {
        let is_removed = self.commands.as_ref().is_some_and(|commands| !commands.queues.is_live());
        is_removed || self.faults.waiting().next().is_some()
    }

    /// Compiles the kernels of a first batch all at once, since some take a second each.
    fn preload(&self, key: Key, work: &Work, needs_queues: bool) {
        let mut programs = Kernels::programs_for(work).to_vec();
        programs.extend(key.cache_of.iter().flat_map(|_| [&ROW_CACHE, &ROW_COPY]));
        programs.extend(needs_queues.then_some(&PROBE));
        let defines = GpuQueues::defines_for(&self.source.volume).filter(|_| needs_queues);
        let commands = defines.map(|defines| (Commands::program(key), defines));
        let others = programs.into_iter().map(|program| (program, &[][..]));
        preload(&*self.device, commands.into_iter().chain(others));
    }

    /// Makes the cache of `table` if need be, and checks that it is not out of date.
    fn ready_cache(&mut self, table: &TableState) -> Result<()> {
        if let (None, Some(bytes)) = (&self.cache, table.cache_bytes) {
            self.cache = Some(RowCache::new(&self.source, &self.device, &table.rows, bytes)?);
        }
        self.check_cache()
    }

    fn check_cache(&self) -> Result<()> {
        self.cache.as_ref().map_or(Ok(()), RowCache::check_current)
    }

    /// Readies the queues for a gather of `table`, and returns the address of their zone map.
    fn ready_queues(&mut self, key: Key, table: &Arc<TableState>) -> Result<u64> {
        if self.needs_recovery() && self.running().next().is_none() {
            self.end()?;
        }
        let open = || Commands::open(&self.source, &self.device, key);
        let commands = self.commands.take().map_or_else(open, Ok)?;
        let commands = self.commands.insert(commands);
        commands.queues.begin()?;
        let zones = commands.access.zone_map.as_ref().map_or(0, |map| map.address());
        self.faults.add_user(table);
        Ok(zones)
    }

    /// The lane that is busy with `stream`, or else an idle or a new one, or else the least busy.
    fn lane_for(&mut self, stream: Stream) -> usize {
        let cost = |lane: &Lane| match lane.running.len() {
            1.. if lane.stream == stream => 0,
            gathers => 1 + gathers,
        };
        match self.lanes.iter().map(cost).zip(0..).min() {
            Some((cost, lane)) if cost <= 1 || self.lanes.len() == MOST_LANES => lane,
            _ => {
                self.lanes.push(Lane::default());
                self.lanes.len() - 1
            }
        }
    }

    /// # Safety
    /// As for [`Gatherer::start`].
    unsafe fn launch(
        &mut self,
        mut work: Work,
        needs_queues: bool,
        owner: Owner,
        call: Call,
    ) -> Result<()> {
        let (stream, lane) = (call.stream, self.lane_for(call.stream));
        let (lane, mut launches) = (&mut self.lanes[lane], Vec::new());
        if let Some(last) = lane.running.back_mut().and_then(|last| last.launches.last_mut()) {
            // SAFETY: the caller vouches for the stream.
            unsafe { last.precede(stream) }?;
        }
        let record = self.free_records.pop().expect("`end` has freed them all");
        work.batch.fault = self.records.device_address() + record;
        let commands = self.commands.as_ref().filter(|_| needs_queues);
        let mut lineup = Lineup { stream, scratch: &mut lane.scratch, launches: &mut launches };
        // SAFETY: it runs after the lane's other gathers, and is kept with its memory until it has
        // ended. A mark that fails has waited for the stream.
        let (started, mark) = unsafe {
            let started = self.kernels.launch(&work, commands, self.cache.as_ref(), &mut lineup);
            (started, self.device.mark(stream))
        };
        let marked = mark.map(|mark| launches.push(mark));
        self.last_serial += 1;
        lane.stream = stream;
        lane.running.push_back(Gather {
            serial: self.last_serial,
            owner,
            launches,
            record,
            _call: call,
        });
        started.and(marked)
    }

    /// # Safety
    /// As for [`Gatherer::start`], and the graph must keep this gatherer.
    unsafe fn capture(
        &mut self,
        mut work: Work,
        graph: Weak<()>,
        owner: Owner,
        call: Call,
    ) -> Result<()> {
        let Call { stream, view, writing, .. } = call;
        self.source.tier.iter().try_for_each(|tier| tier.watch())?;
        let (record, mut scratch) =
            (PinnedMemory::new(&*self.device, Length(RECORD_BYTES))?, Scratch::default());
        (work.batch.fault, scratch.slots.is_exact) = (record.device_address(), true);
        let mut captured = Captured { graph, owner, record, view, _writing: writing, scratch };
        let mut lineup =
            Lineup { stream, scratch: &mut captured.scratch, launches: &mut Vec::new() };
        // SAFETY: the caller's promise, and what it has to itself is kept until the graph has gone.
        let started = unsafe {
            self.kernels.launch(&work, self.commands.as_ref(), self.cache.as_ref(), &mut lineup)
        };
        self.captured.push(captured);
        started
    }

    /// Lets go of the gathers that have ended.
    fn retire(&mut self) {
        for lane in &mut self.lanes {
            while let Some(gather) = lane.running.front_mut() {
                match gather.launches.last_mut().map(|launch| launch.poll()) {
                    Some(Ok(None)) => break,
                    Some(Err(error)) => gather.owner.table.fail(error),
                    _ => {}
                }
                self.faults.read(&self.records, gather.record, &gather.owner);
                self.free_records.push(gather.record);
                lane.running.pop_front();
            }
        }
    }

    /// Lets the drive's threads sleep, if no kernel can need them.
    fn rest(&mut self) -> Result<()> {
        if self.is_in_use() {
            return Ok(());
        }
        if self.faults.waiting().next().is_some() {
            return self.end();
        }
        let paused = self.commands.as_mut().map_or(Ok(()), |commands| commands.queues.pause());
        self.faults.settle(&self.source.volume, paused)
    }

    /// Waits for every replay, and gives the graphs' failures to their tables.
    fn read_graphs(&mut self) {
        let waited = if self.captured.is_empty() { Ok(()) } else { self.device.wait_for_replays() };
        for Captured { owner, record, .. } in &self.captured {
            waited.clone().unwrap_or_else(|error| owner.table.fail(error));
            self.faults.read(record, 0, owner);
        }
    }

    /// The same, and readies the queues and the pins for further replays.
    fn check_graphs(&mut self) -> Result<()> {
        let (tier, name) = (self.source.tier.clone(), self.source.volume.name().to_owned());
        // Once this has withdrawn stale pins, the wait below makes sure that no replay reads them.
        tier.iter().try_for_each(|tier| tier.current().map(drop))?;
        // This comes before the wait, since a graph that goes during it may have a replay left.
        let dead: Vec<_> = self.captured.iter().map(|it| it.graph.strong_count() == 0).collect();
        self.read_graphs();
        let cached = self.check_cache();
        for Captured { owner: Owner { table, .. }, view, .. } in &mut self.captured {
            cached.clone().unwrap_or_else(|error| table.fail(error));
            let Some((tier, view)) = tier.as_ref().zip(view.as_mut()) else { continue };
            if mem::replace(view, tier.current()?).changes != view.changes {
                table.fail(changed_under_graph(&name));
            }
            let demand = Demand { range: table.rows.range(), rows: Some((0, 0)), waits: false };
            tier.prepare(Some(&self.device), &demand)?;
        }
        let mut dead = dead.into_iter();
        self.captured.retain(|_| dead.next() == Some(false));
        if self.needs_recovery() { self.end() } else { self.rest() }
    }

    /// Waits for all gathers, ends the queues' launch, and gives its failure to the tables that it
    /// hit. It fails only if it is interrupted.
    fn end(&mut self) -> Result<()> {
        self.read_graphs();
        let mut gathers: Vec<_> =
            self.lanes.iter_mut().flat_map(|lane| lane.running.drain(..)).collect();
        let launches = gathers.iter_mut().flat_map(|gather| gather.launches.drain(..));
        let ended = match self.commands.as_mut().filter(|commands| commands.queues.is_active()) {
            Some(commands) => commands.queues.end(launches.map(Ok).collect(), None).map(drop),
            None => launches.map(|mut launch| launch.wait().map(drop)).fold(Ok(()), Result::and),
        };
        for gather in &gathers {
            self.faults.add_user(&gather.owner.table);
            self.faults.read(&self.records, gather.record, &gather.owner);
            self.free_records.push(gather.record);
        }
        let settled = self.faults.settle(&self.source.volume, ended);
        // The queues come back at the same addresses, so the graphs can be replayed.
        if let Some(commands) = self.commands.as_mut().filter(|_| !self.captured.is_empty())
            && let Err(error) = wait::uninterrupted(|| commands.queues.begin())
        {
            self.captured.iter().for_each(|it| it.owner.table.fail(error.clone()));
        }
        settled
    }
}

impl Drop for State {
    /// No kernel may outlive its queues or its memory. The graphs have gone, since each kept this.
    fn drop(&mut self) {
        self.captured.clear();
        let _ = self.end();
        self.closing.take().map(JoinHandle::join);
    }
}
