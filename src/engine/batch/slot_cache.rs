//! A table's slots on one GPU, and the launches that go around the reads of an acquire.

use std::{
    mem::offset_of,
    ops::{Range, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use super::{
    TableState,
    scratch::{self, LaunchList},
    slot_layout::{SlotLayout, Slots},
    sys,
    work::{Operation, Work},
};
use crate::{
    Error, Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Launch, Program, Stream},
    engine::{
        array::{ArrayCounts, sys::NVM_ARRAY_WAYS},
        coherence::{CacheKind, Coherence, Registration, Suspend},
    },
    nvme::{
        dma::{Guard, Layout, Length},
        volume::{Indices, Ranges, Rows, Selection, Wanted},
    },
};

/// The kernel of an acquire's steps.
pub const SLOT_CACHE: Program =
    crate::program!(nvm_slot_cache, "", "slot_cache.cu", ["indices.cuh", "kernel.h"]);

/// One block takes all steps before the reads, in one launch, if it has a thread for each index and a window of
/// at most this many slots.
const BLOCK_WINDOW: u32 = 4096;
const BLOCK_THREADS: u32 = 256;

/// Which bytes of its file a cache's rows are of. A slot of another generation counts as empty.
pub struct Generation {
    /// It is odd while no row may be kept, and never 0.
    number: AtomicU32,
    /// A GPU's records, which start with its `nvm_slot_state`.
    records: Option<Arc<DeviceMemory>>,
}

impl Generation {
    /// Registers the cache of `table`, with its `records` if it is on a GPU.
    pub fn register(
        coherence: &Arc<Coherence>,
        table: &TableState,
        records: Option<Arc<DeviceMemory>>,
    ) -> Result<(Arc<Self>, Registration)> {
        let generation = Arc::new(Self { number: AtomicU32::new(0), records });
        generation.set(2)?;
        let kind = CacheKind::Rows { table: table.id, context: None, control: generation.clone() };
        Ok((generation, coherence.register(&table.rows.range(), kind)?))
    }

    pub fn get(&self) -> u32 {
        self.number.load(SeqCst)
    }

    fn set(&self, number: u32) -> Result<()> {
        self.number.store(number, SeqCst);
        let Some(records) = &self.records else { return Ok(()) };
        records.upload(offset_of!(sys::nvm_slot_state, generation) as u64, &number)
    }
}

impl Suspend for Generation {
    fn suspend(&self) -> Result<()> {
        self.set(self.get() | 1)
    }

    fn resume(&self, _stale: &Range<u64>) -> Result<()> {
        self.set((self.get() | 1).wrapping_add(1).max(2))
    }
}

pub struct SlotCache {
    device: Arc<dyn Device>,
    kernel: Kernel<sys::nvm_slot_params>,
    layout: SlotLayout,
    rows: Arc<DeviceMemory>,
    records: Arc<DeviceMemory>,
    /// The kernel's parameters, but for those of a call.
    params: sys::nvm_slot_params,
    /// The table's number of rows and their size, and one row that is all of its drive.
    table: Rows,
    drive: Rows,
    /// The stream of the last acquire outside a graph, and what that call was given to keep.
    holder: Option<(Stream, Arc<Guard>)>,
    prefetches: (Stream, Guard),
    pub registration: Registration,
}

impl SlotCache {
    pub fn new(
        coherence: &Arc<Coherence>,
        device: &Arc<dyn Device>,
        table: &TableState,
    ) -> Result<Self> {
        let (layout, storage) = (SlotLayout::of(table)?, &coherence.storage);
        let offsets = table.stack.as_ref().map_or(&[][..], |stack| &stack.offsets);
        let mut parts = Layout::default();
        let state_at = parts.array::<sys::nvm_slot_state>(1)?.offset;
        let slots_at = parts.array::<sys::nvm_slot>(layout.count)?.offset;
        let index_at = parts.array::<u32>(layout.entries)?.offset;
        let history_at = parts.array::<u64>(layout.entries)?.offset;
        let parts_at = parts.array::<sys::nvm_row_part>(layout.parts.len() as u64)?.offset;
        let offsets_at = parts.array::<u64>(offsets.len() as u64)?.offset;
        let allocate = |length: Length| {
            DeviceMemory::new(device, Length(length.0.max(1)))
                .map(Arc::new)
                .map_err(|error: Error| error.context("cannot make a table's cache"))
        };
        let (rows, records) = (allocate(layout.memory.length())?, allocate(parts.length())?);
        records.upload(parts_at, &layout.parts[..])?;
        if !offsets.is_empty() {
            records.upload(offsets_at, offsets)?;
        }
        let (start, set_count) = (records.address(), layout.entries / u64::from(NVM_ARRAY_WAYS));
        // A prefetch that an acquire waits for may itself wait this long for the drive.
        let timeout = storage.timeout().saturating_mul(2).min(Duration::from_nanos(u64::MAX));
        let params = sys::nvm_slot_params {
            state: start + state_at,
            slots: start + slots_at,
            index: start + index_at,
            history: start + history_at,
            reciprocal: u64::MAX / set_count,
            parts: start + parts_at,
            part_offsets: if table.stack.is_some() { start + offsets_at } else { 0 },
            timeout_ns: timeout.as_nanos() as u64,
            slot_count: layout.count as u32,
            set_count: set_count as u32,
            part_count: layout.parts.len() as u32,
            ..Default::default()
        };
        Ok(Self {
            device: device.clone(),
            kernel: Kernel::load(&**device, &SLOT_CACHE, &[])?,
            layout,
            rows,
            params,
            table: Rows::new(0, table.row_bytes(), table.count()),
            drive: Rows::one(0, storage.bytes()),
            holder: None,
            prefetches: device.lease_stream()?,
            registration: Generation::register(coherence, table, Some(records.clone()))?.1,
            records,
        })
    }

    pub fn slots(&self) -> Slots {
        self.layout.slots(self.rows.address(), self.rows.clone())
    }

    pub fn counts(&self) -> Result<ArrayCounts> {
        let sys::nvm_slot_state { hits, misses, evictions, .. } = self.records.to_vec(0, 1)?[0];
        Ok(ArrayCounts { hits, misses, evictions, write_backs: 0 })
    }

    /// Orders a call that was made on `stream`, outside a graph. Returns the stream that it is to run on, and
    /// the work that this now waits for.
    ///
    /// A prefetch runs on a stream of our own. An acquire may replace the rows of the last one, and so waits
    /// for all that has been put on that one's stream.
    ///
    /// # Safety
    /// `stream` must be live. That of an acquire must stay so while its `memory` lives.
    pub unsafe fn order(
        &mut self,
        operation: Operation,
        stream: Stream,
        memory: &Arc<Guard>,
    ) -> Result<(Stream, Option<Box<dyn Launch>>)> {
        let (earlier, own) = match (operation, &self.holder) {
            (Operation::Prefetch, _) => (stream, self.prefetches.0),
            (_, holder) => (holder.as_ref().map_or(stream, |holder| holder.0), stream),
        };
        let mut waited = None;
        // SAFETY: the caller's promise, for this call and the last. Work before a capture cannot be marked.
        unsafe {
            if earlier != own && !self.device.check_stream(earlier)? {
                waited.insert(self.device.mark(earlier)?).precede(own)?;
            }
        }
        if operation == Operation::Acquire {
            self.holder = Some((stream, memory.clone()));
        }
        Ok((own, waited))
    }

    /// The parameters of the steps of `work`, in the scratch memory of `list`.
    fn plan(&self, work: &Work, list: &mut LaunchList) -> Result<sys::nvm_slot_params> {
        let (count, mut layout) = (work.batch.count, Layout::default());
        let (room, most_misses) = (count.next_power_of_two(), count.min(self.layout.count));
        let call = layout.array::<sys::nvm_slot_call>(1)?;
        let missed = layout.array::<sys::nvm_slot_miss>(room)?;
        let owners = layout.array::<u32>(2 * room)?;
        let (owner_of, slot_of) = (layout.array::<u32>(room)?, layout.array::<u32>(room)?);
        let victims = layout.array::<u32>(room)?;
        let parts = room.min(self.layout.count) * u64::from(self.params.part_count);
        let ranges = layout.array::<sys::nvm_range>(parts)?;
        let start = scratch::reserve(&mut list.scratch.probes, &self.device, &layout)?;
        Ok(sys::nvm_slot_params {
            batch: sys::nvm_gather_batch { rows: self.table.count, ..work.batch },
            call: start + call.offset,
            missed: start + missed.offset,
            owners: start + owners.offset,
            owner_of: start + owner_of.offset,
            slot_of: start + slot_of.offset,
            victims: start + victims.offset,
            ranges: start + ranges.offset,
            owner_bits: room.ilog2() + 1,
            most_misses: most_misses as u32,
            window: self.layout.window(most_misses) as u32,
            kind: match work.operation {
                Operation::Prefetch => sys::NVM_SLOT_PREFETCH,
                _ => sys::NVM_SLOT_ACQUIRE,
            },
            ..self.params
        })
    }

    /// The batch of the ranges that a call's steps will list.
    fn reads(&self, params: &sys::nvm_slot_params) -> Work<'_> {
        let count = u64::from(params.most_misses) * u64::from(params.part_count);
        let column = |field: usize| {
            Indices::column(params.ranges + field as u64, count, size_of::<sys::nvm_range>())
        };
        let ranges = Ranges {
            offsets: column(offset_of!(sys::nvm_range, offset)),
            lengths: column(offset_of!(sys::nvm_range, bytes)),
            places: Some(column(offset_of!(sys::nvm_range, place))),
            capacity: self.rows.length().0,
        };
        let selection = Selection { wanted: Wanted::Ranges(ranges), memory: self.rows.address() };
        let mut reads = Work::new(Operation::Read, &self.drive, &selection);
        let sys::nvm_gather_batch { file, zones, fault, counts, .. } = params.batch;
        let failure_flag = params.call + offset_of!(sys::nvm_slot_call, has_failed) as u64;
        reads.batch =
            sys::nvm_gather_batch { file, zones, fault, counts, failure_flag, ..reads.batch };
        reads.most_bytes = u64::from(params.most_misses) * self.table.row_bytes;
        reads
    }

    /// Gives the rows of `work` slots. `read` must launch the batch of ranges that fills those.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work` names
    /// must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn around(
        &self,
        work: &Work,
        list: &mut LaunchList,
        read: impl FnOnce(Work, &mut LaunchList) -> Result<()>,
    ) -> Result<()> {
        let (params, count) = (self.plan(work, list)?, work.batch.count);
        let launch =
            |list: &mut LaunchList, steps: RangeInclusive<_>, items: u64, has_failed: bool| {
                let (first_step, last_step) = steps.into_inner();
                let (threads, grid) = if first_step == last_step {
                    let threads = self.device.info().threads_for(items);
                    (threads, Grid::covering(threads))
                } else {
                    (BLOCK_THREADS, Grid::spread(BLOCK_THREADS, 1))
                };
                let has_failed = has_failed.into();
                let params =
                    sys::nvm_slot_params { first_step, last_step, threads, has_failed, ..params };
                // SAFETY: the caller's promise, and this is the kernel's structure.
                unsafe { list.enqueue(&self.kernel, grid, &params) }
            };
        let steps = [
            (sys::NVM_SLOT_BEGIN, count),
            (sys::NVM_SLOT_FIND, count),
            (sys::NVM_SLOT_COUNT, params.window.into()),
            (sys::NVM_SLOT_EVICT, params.window.into()),
            (sys::NVM_SLOT_ASSIGN, params.most_misses.into()),
        ];
        let planned = if count <= BLOCK_THREADS.into() && params.window <= BLOCK_WINDOW {
            launch(list, sys::NVM_SLOT_BEGIN..=sys::NVM_SLOT_ASSIGN, count, false)
        } else {
            steps.into_iter().try_for_each(|(step, items)| launch(list, step..=step, items, false))
        };
        let filled = planned.and_then(|()| read(self.reads(&params), list));
        // Whatever has failed, the last step must release the lock.
        let ended = launch(list, sys::NVM_SLOT_END..=sys::NVM_SLOT_END, count, filled.is_err());
        filled.and(ended)
    }
}
