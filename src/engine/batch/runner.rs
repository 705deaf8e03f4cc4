//! The batches in flight on one GPU and drive, from any number of tables, streams, threads and graphs.

use std::{
    hint,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Key, TableState,
    batches::{Batches, Call},
    faults::Owner,
    kernels::Cache,
    plan::Pinned,
    recent::{self, HoldsQueues},
    slot_layout::Slots,
    work::Work,
};
use crate::{
    Result,
    cuda::Device,
    engine::{
        array::ArrayCounts,
        exit::{self, Unfinished},
        info::Info,
        source::Source,
    },
    file::Served,
    nvme::volume::Selection,
    queue::GpuQueues,
    wait::{self, Backoff},
};

/// How to wait for a batch. Beside busy threads, one that spins for long loses whole time slices, while
/// one that sleeps is woken at once. But Linux adds 50 µs to a sleep, which only a longer batch can afford.
const WAIT: Backoff = Backoff { spin: Duration::from_millis(1), divisor: 64, ..Backoff::SPIN };

/// Runs the batches that have one key.
pub struct Runner {
    pub key: Key,
    batches: Mutex<Batches>,
}

impl Runner {
    pub fn new(key: Key, source: &Arc<Source>, device: &Arc<dyn Device>) -> Result<Arc<Self>> {
        let batches = Batches::new(key, source, device)?;
        source.note_in_place();
        let runner = Arc::new(Self { key, batches: Mutex::new(batches) });
        exit::register(&**device, Arc::downgrade(&runner) as _);
        Ok(runner)
    }

    pub fn device(&self) -> Result<Arc<dyn Device>> {
        Ok(wait::lock(&self.batches)?.device.clone())
    }

    pub fn info(&self) -> Result<Info> {
        let batches = wait::lock(&self.batches)?;
        let (source, storage) = (&batches.source, batches.source.storage());
        let by_list = batches.list_server().map(|_| source.info_of_lists(batches.device.info()));
        let mut info = source.info(by_list.or(batches.queues().map(|it| Info::of(storage, it))));
        if batches.cache.as_ref().is_some_and(|cache| cache.registration().is_unstable()) {
            info.warnings.push(
                "the cache is not in use, since another program could write the file unnoticed"
                    .into(),
            );
        }
        Ok(info)
    }

    pub fn cache_counts(&self) -> Result<ArrayCounts> {
        wait::lock(&self.batches)?.cache.as_ref().map_or(Ok(ArrayCounts::default()), Cache::counts)
    }

    /// The bytes of `table` that came from the page cache, and that took a command or a read call.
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

    /// The slots of `table`, which are made if need be. The key must be that of its slots.
    pub fn slots(&self, table: &TableState) -> Result<Slots> {
        let mut batches = wait::lock(&self.batches)?;
        batches.ready_cache(table)?;
        let Some(Cache::Slots(cache)) = &batches.cache else { unreachable!("the key has slots") };
        Ok(cache.slots())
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
    /// device's memory for as long as the call's `memory` lives, or in a graph whenever that runs.
    pub unsafe fn start(
        self: &Arc<Self>,
        table: &Arc<TableState>,
        selection: &Selection,
        call: Call,
    ) -> Result<()> {
        let batches = &mut *wait::lock(&self.batches)?;
        let mut work = Work::new(call.operation, &table.rows, selection);
        work.most_bytes = call.most_bytes.unwrap_or(work.most_bytes);
        batches.retire();
        let (plan, trial) = batches.plan(table, &work, &call);
        work.batch.file = call
            .view
            .as_ref()
            .filter(|_| plan.pinned != Pinned::Never)
            .map_or(0, |view| view.address);
        if let Some(again) = batches.opens_light_transport(&plan)? {
            recent::opened(Arc::downgrade(self) as _, again);
        }
        batches.ready(table, &plan, &mut work)?;
        let signed = work.batch.indices.is_signed != 0;
        let owner = Owner { table: table.clone(), signed, ranges: work.ranges };
        if !call.is_captured {
            // SAFETY: the caller's promise.
            return unsafe { batches.launch(work, (&plan, trial), owner, call) };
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
        let mut idle_since = start;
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
            let server = batches.list_server().cloned();
            let needs_threads = queues.is_some() || server.is_some() && self.key.writes;
            let keeps_cpu = !needs_threads && !batches.device.info().is_simulator();
            drop(batches);
            if let Err(error) = wait::check_interrupt() {
                let stop = || wait::lock(&self.batches).and_then(|mut batches| batches.end());
                return wait::interruptible(|| true, stop).and(Err(error));
            }
            if server.is_some_and(|server| server.help()) {
                idle_since = Instant::now();
                continue;
            }
            match idle_since.elapsed() {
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
        self.batches.try_lock().is_some_and(|mut batches| batches.close_idle_transport())
    }
}
