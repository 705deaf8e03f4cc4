//! Gathers in flight on one set of queues, from any number of tables, streams and threads.
//!
//! Each gather has a fault record of its own, so one that succeeds is done with as soon as its kernel
//! has ended. Only the queues can say why a read failed, and only once all their kernels have ended.

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::{
    Key, TableState,
    kernel::{GatherKernel, Scratch},
    sys::nvm_gather_fault,
};
use crate::{
    Error, ErrorKind, Result,
    cuda::{Launch, PinnedMemory, Stream},
    dma::{Guard, Length},
    queue::GpuQueues,
    runtime::{ArrayCounts, Info, array::cache::Cache, range_lock::RangeLocks},
    spec::{Status, io},
    volume::{Selection, bad_index},
    wait::{self, Backoff},
};

/// Gathers on this many streams run side by side. Further ones wait for their turn on the GPU.
const MOST_LANES: usize = 8;
/// This many gathers may be in flight. The next waits for them.
const FAULT_RECORDS: u64 = 1024;
const RECORD_BYTES: u64 = size_of::<nvm_gather_fault>() as u64;

/// One call's work.
pub struct Gather {
    /// Counts the gatherer's gathers from 1.
    serial: u64,
    pub table: Arc<TableState>,
    launches: Vec<Box<dyn Launch>>,
    /// The offset of its fault record.
    record: u64,
    signed: bool,
    _memory: Guard,
}

/// Gathers that run one after another, and so share their scratch memory.
struct Lane {
    scratch: Option<Scratch>,
    stream: Stream,
    running: VecDeque<Gather>,
}

struct State {
    queues: GpuQueues,
    kernel: GatherKernel,
    lanes: Vec<Lane>,
    records: PinnedMemory,
    free_records: Vec<u64>,
    last_serial: u64,
    /// The tables that have gathered since the queues' `begin`.
    tables: Vec<Arc<TableState>>,
    /// Gathers that have ended with a failed read, and wait for the queues' explanation.
    failed: Vec<(Gather, nvm_gather_fault)>,
}

pub struct Gatherer {
    pub key: Key,
    pub info: Info,
    state: Mutex<State>,
}

impl Gatherer {
    pub fn new(
        key: Key,
        queues: GpuQueues,
        locks: &Arc<RangeLocks>,
        table: &TableState,
    ) -> Result<Self> {
        let (info, kernel) = (Info::of(&queues), GatherKernel::load(key, &queues, locks, table)?);
        let records = PinnedMemory::new(&**queues.device(), Length(FAULT_RECORDS * RECORD_BYTES))?;
        let free_records = (0..FAULT_RECORDS).map(|index| index * RECORD_BYTES).collect();
        let (lanes, last_serial, tables, failed) = Default::default();
        let state =
            State { queues, kernel, lanes, records, free_records, last_serial, tables, failed };
        Ok(Self { key, info, state: Mutex::new(state) })
    }

    pub fn cache_counts(&self) -> Result<ArrayCounts> {
        wait::lock(&self.state)?.kernel.cache().map_or(Ok(ArrayCounts::default()), Cache::counts)
    }

    /// Puts a gather on `stream`.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. The indices and the output must be the device's
    /// memory for as long as `memory` lives.
    pub unsafe fn start(
        &self,
        table: &Arc<TableState>,
        selection: &Selection,
        stream: Stream,
        memory: Guard,
    ) -> Result<()> {
        let state = &mut *wait::lock(&self.state)?;
        // SAFETY: the caller vouches for the stream.
        unsafe { state.queues.device().check_stream(stream) }?;
        state.kernel.cache().map_or(Ok(()), Cache::check_current)?;
        state.retire();
        // An earlier failure may have stopped or removed the queues.
        let is_spoilt = !state.failed.is_empty() || !state.queues.is_live();
        if is_spoilt && state.running().next().is_none() || state.free_records.is_empty() {
            state.end()?;
        }
        let lane = state.lane_for(stream)?;
        state.queues.begin()?;
        state.tables.retain(|known| Arc::strong_count(known) > 1 && !Arc::ptr_eq(known, table));
        state.tables.push(table.clone());
        let (lane, mut launches) = (&mut state.lanes[lane], Vec::new());
        if let Some(last) = lane.running.back_mut().and_then(|last| last.launches.last_mut()) {
            // SAFETY: the caller vouches for the stream.
            unsafe { last.precede(stream) }?;
        }
        let record = state.free_records.pop().expect("`end` has freed them all");
        let own = (lane.scratch.as_ref(), state.records.device_address() + record);
        // SAFETY: it runs after the lane's other gathers, and is kept with `memory` until it has ended.
        let started =
            unsafe { state.kernel.launch(&state.queues, own, selection, stream, &mut launches) };
        state.last_serial += 1;
        let (serial, signed) = (state.last_serial, selection.indices.is_some_and(|it| it.signed));
        if launches.is_empty() {
            state.free_records.push(record);
        } else {
            lane.stream = stream;
            lane.running.push_back(Gather {
                serial,
                table: table.clone(),
                launches,
                record,
                signed,
                _memory: memory,
            });
        }
        started
    }

    /// Waits for the gathers that `is_wanted` picks, and leaves their failures with their tables. It
    /// fails only if it is interrupted, which stops all gathers on these queues.
    pub fn wait(&self, is_wanted: impl Fn(&Gather) -> bool) -> Result<()> {
        let (start, mut next_check) = (Instant::now(), GpuQueues::HEALTH_INTERVAL);
        loop {
            let mut state = wait::lock(&self.state)?;
            state.retire();
            if !state.running().any(&is_wanted) {
                let has_failed = state.failed.iter().any(|(gather, _)| is_wanted(gather));
                return if has_failed || state.running().next().is_none() {
                    state.end()
                } else {
                    Ok(())
                };
            }
            if start.elapsed() >= next_check {
                next_check = start.elapsed() + GpuQueues::HEALTH_INTERVAL;
                if state.queues.check_health().is_err() {
                    return state.end();
                }
            }
            drop(state);
            if let Err(error) = wait::check_interrupt() {
                let stop = || wait::lock(&self.state).and_then(|mut state| state.end());
                return wait::interruptible(|| true, stop).and(Err(error));
            }
            Backoff::SPIN.pause(start.elapsed());
        }
    }

    /// The same, but not for gathers that other threads start meanwhile.
    pub fn wait_for_started(&self, is_wanted: impl Fn(&Gather) -> bool) -> Result<()> {
        let last = wait::lock(&self.state)?.last_serial;
        self.wait(|gather| gather.serial <= last && is_wanted(gather))
    }
}

impl State {
    fn running(&self) -> impl Iterator<Item = &Gather> {
        self.lanes.iter().flat_map(|lane| &lane.running)
    }

    /// The lane that is busy with `stream`, or else an idle or a new one, or else the least busy.
    fn lane_for(&mut self, stream: Stream) -> Result<usize> {
        let cost = |lane: &Lane| match lane.running.len() {
            1.. if lane.stream == stream => 0,
            gathers => 1 + gathers,
        };
        let best = self.lanes.iter().map(cost).zip(0..).min();
        if best.is_some_and(|(cost, _)| cost <= 1) || self.lanes.len() == MOST_LANES {
            return Ok(best.map_or(0, |(_, lane)| lane));
        }
        match self.kernel.scratch(&self.queues) {
            Ok(scratch) => self.lanes.push(Lane { scratch, stream, running: VecDeque::new() }),
            Err(error) => return best.map(|(_, lane)| lane).ok_or(error),
        }
        Ok(self.lanes.len() - 1)
    }

    /// Lets go of the gathers that have ended.
    fn retire(&mut self) {
        for lane in 0..self.lanes.len() {
            while let Some(gather) = self.lanes[lane].running.front_mut() {
                match gather.launches.last_mut().map(|launch| launch.poll()) {
                    Some(Ok(None)) => break,
                    Some(Err(error)) => gather.table.fail(error),
                    _ => {}
                }
                let gather = self.lanes[lane].running.pop_front().expect("it was just looked at");
                self.read_record(gather);
            }
        }
    }

    fn read_record(&mut self, gather: Gather) {
        let mut fault = nvm_gather_fault::default();
        self.records.read(gather.record, fault.as_mut_bytes());
        self.records.fill(gather.record, RECORD_BYTES, 0);
        self.free_records.push(gather.record);
        if fault.failed_reads != 0 {
            self.failed.push((gather, fault));
        } else if fault.bad_indices != 0 {
            let index =
                if gather.signed { (fault.index as i64).into() } else { fault.index.into() };
            gather.table.fail(bad_index(index, fault.position, gather.table.rows.count));
        }
    }

    /// Waits for all gathers, ends the queues' launch, and gives its failure to the tables that it
    /// hit. It fails only if it is interrupted.
    fn end(&mut self) -> Result<()> {
        if self.tables.is_empty() {
            return Ok(());
        }
        let mut gathers: Vec<_> =
            self.lanes.iter_mut().flat_map(|lane| lane.running.drain(..)).collect();
        let launches = gathers.iter_mut().flat_map(|gather| gather.launches.drain(..)).map(Ok);
        let ended = self.queues.end(launches.collect(), None).map(drop);
        let ended = ended.and(self.kernel.cache().map_or(Ok(()), Cache::take_fault));
        gathers.into_iter().for_each(|gather| self.read_record(gather));
        let (tables, failed) = (mem::take(&mut self.tables), mem::take(&mut self.failed));
        let Err(error) = ended else { return Ok(()) };
        // The queues describe only their first failure, which may be another table's.
        let is_shared = failed.windows(2).any(|two| !Arc::ptr_eq(&two[0].0.table, &two[1].0.table));
        for (gather, fault) in &failed {
            let own = (is_shared && fault.nvme_status != 0).then(|| self.describe(fault));
            gather.table.fail(own.unwrap_or_else(|| error.clone()));
        }
        let is_interrupt = error.kind() == ErrorKind::Aborted;
        if failed.is_empty() && !is_interrupt {
            tables.iter().for_each(|table| table.fail(error.clone()));
        }
        if is_interrupt { Err(error) } else { Ok(()) }
    }

    fn describe(&self, fault: &nvm_gather_fault) -> Error {
        let (volume, status) = (self.queues.volume(), Status::from_field(fault.nvme_status as u16));
        let what = io::describe(io::READ, fault.lba, volume.name());
        let member = &volume.members()[volume.locate(fault.lba << volume.block_shift()).member];
        member
            .transport()
            .explain(Error::new(ErrorKind::Command(status), format!("{what} failed: {status}")))
    }
}

impl Drop for State {
    /// No kernel may outlive its queues or its memory.
    fn drop(&mut self) {
        let _ = self.end();
    }
}
