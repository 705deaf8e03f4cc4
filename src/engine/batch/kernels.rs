//! The launches of one batch: its cache's, a sort or a plan of its ranges, the rows in place, and the
//! commands.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{
    commands::Commands,
    plan::Plan,
    row_cache::RowCache,
    scratch::{self, LaunchList, Scratch},
    sys,
    work::{Operation, Work, integers},
};
use crate::{
    Result,
    cuda::{Device, Grid, Kernel, Program},
    nvme::{
        dma::{Layout, Length},
        volume::{Ranges, Rows},
    },
};

/// The kernel that reads pinned rows.
pub const IN_PLACE: Program =
    crate::program!(nvm_gather_in_place, "", "in_place.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that sorts a batch.
pub const SORT: Program =
    crate::program!(nvm_gather_sort, "", "sort.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that checks and adds up a batch of ranges.
pub const PLAN_RANGES: Program =
    crate::program!(nvm_plan_ranges, "", "ranges.cu", ["indices.cuh", "kernel.h"]);

/// A larger batch is sorted in parts, which bounds the sort's memory at 88 MiB.
const MOST_SORTED: u64 = 1 << 22;
const MOST_BUCKETS: u64 = 1 << 20;

/// The kernels that need no queues. Each is compiled when it is first needed.
pub struct Kernels {
    device: Arc<dyn Device>,
    in_place: Option<Kernel<sys::nvm_gather_in_place_params>>,
    sort: Option<Kernel<sys::nvm_sort_params>>,
    ranges: Option<Kernel<sys::nvm_ranges_params>>,
}

fn grid(threads: u64) -> Grid {
    Grid::covering(threads as u32)
}

impl Kernels {
    pub fn new(device: &Arc<dyn Device>) -> Self {
        Self { device: device.clone(), in_place: None, sort: None, ranges: None }
    }

    /// The kernels that batches like this one may need, whatever their size.
    pub fn programs_for(plan: &Plan) -> impl Iterator<Item = &'static Program> {
        let needs = [
            (&PLAN_RANGES, plan.is_ranges),
            (&SORT, plan.sorts(u64::MAX)),
            (&IN_PLACE, plan.has_in_place_kernel(true)),
        ];
        needs.into_iter().filter(|(_, is_needed)| *is_needed).map(|(program, _)| program)
    }

    /// Loads all that a later batch of this kind may need, so that only the first waits for that.
    pub fn load_for(&mut self, plan: &Plan) -> Result<()> {
        fn load<P: IntoBytes + Immutable>(
            kernel: &mut Option<Kernel<P>>,
            device: &dyn Device,
            program: &Program,
            plan: &Plan,
        ) -> Result<()> {
            if kernel.is_none() && Kernels::programs_for(plan).any(|it| it.entry == program.entry) {
                *kernel = Some(Kernel::load(device, program, &[])?);
            }
            Ok(())
        }

        load(&mut self.ranges, &*self.device, &PLAN_RANGES, plan)?;
        load(&mut self.sort, &*self.device, &SORT, plan)?;
        load(&mut self.in_place, &*self.device, &IN_PLACE, plan)
    }

    /// Whole warps for `work` items, but no more than run at once.
    fn threads(&self, work: u64) -> u64 {
        work.min(self.device.info().resident_threads.into()).next_multiple_of(32)
    }

    /// Gives `batch` its order, in memory from `scratch`.
    fn plan_sort(
        &self,
        mut batch: sys::nvm_gather_batch,
        scratch: &mut Scratch,
    ) -> Result<sys::nvm_sort_params> {
        let room = batch.count.next_power_of_two();
        let buckets = room.clamp(sys::NVM_SORT_SEGMENT.into(), MOST_BUCKETS);
        let (half, mut layout) = (buckets / u64::from(sys::NVM_SORT_SEGMENT), Layout::default());
        let spans = [2 * room, 2 * buckets, 2 * half + 1, room, room, room, 1]
            .map(|items| layout.array::<u32>(items));
        let start = scratch::reserve(&mut scratch.plan, &self.device, &layout)?;
        let [owners, sizes, segments, keys, ranks, order, refused] =
            spans.map(|span| start + span.expect("it has at most 2^23 items").offset);
        (batch.order, batch.split, batch.end) = (order, segments + 4 * half, segments + 8 * half);
        let row_bits = u64::BITS - batch.rows.leading_zeros();
        Ok(sys::nvm_sort_params {
            batch,
            owners,
            sizes,
            segments,
            keys,
            ranks,
            refused,
            owner_bits: room.ilog2() + 1,
            buckets: buckets as u32,
            row_shift: row_bits.saturating_sub(buckets.ilog2()),
            step: sys::NVM_SORT_CLEAR,
            threads: self.threads(batch.count),
        })
    }

    fn plan_in_place(
        &self,
        batch: &sys::nvm_gather_batch,
        rows: &Rows,
    ) -> Result<sys::nvm_gather_in_place_params> {
        // A long row is worth some idle threads, so that each warp's loads are whole PCIe reads.
        let alignment = if rows.row_bytes >= 256 { 128 } else { 16 };
        // Even a row of no bytes has a chunk, which checks its index.
        let row_chunks = (rows.widest_span(alignment) / 16).max(1);
        let Length(chunks) = Length::product("the batch", &[batch.count, row_chunks])?;
        // With more threads, the loads in flight are spread over more pages than the GPU can translate.
        let most = u64::from(self.device.info().resident_threads / 8);
        Ok(sys::nvm_gather_in_place_params {
            batch: *batch,
            alignment,
            row_chunks,
            threads: self.threads(chunks.min(most)),
        })
    }

    /// Puts a batch on a stream, after `load_for`. It needs `commands` and `cache` if its plan does.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work`
    /// names must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn launch(
        &self,
        work: &Work,
        plan: &Plan,
        commands: Option<&Commands>,
        cache: Option<&RowCache>,
        list: &mut LaunchList,
    ) -> Result<()> {
        let (whole, commands) = (work.batch, commands.filter(|_| plan.has_commands()));
        if let Some((ranges, commands)) = work.ranges.zip(commands) {
            // SAFETY: the caller's promise.
            return unsafe { self.launch_ranges(work, &ranges, commands, list) };
        }
        (0..whole.count).step_by(MOST_SORTED as usize).try_for_each(|first| {
            let mut batch = sys::nvm_gather_batch {
                count: MOST_SORTED.min(whole.count - first),
                first_position: first,
                memory: whole.memory + first * whole.stride,
                ..whole
            };
            batch.indices.address =
                whole.indices.address.wrapping_add(first.wrapping_mul(whole.indices.stride));
            // SAFETY: the caller's promise.
            unsafe {
                let rows = |batch, list: &mut LaunchList| {
                    self.launch_rows(Work { batch, ..*work }, plan, commands, list)
                };
                match cache {
                    Some(cache) if work.operation == Operation::Evict => cache.evict(batch, list),
                    Some(cache) => cache.around(&self.device, batch, list, rows),
                    None => rows(batch, list),
                }
            }
        })
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_rows(
        &self,
        mut work: Work,
        plan: &Plan,
        commands: Option<&Commands>,
        list: &mut LaunchList,
    ) -> Result<()> {
        let (stream, writes) = (list.stream, plan.operation == Operation::Write);
        let sort =
            match plan.sorts(work.batch.count).then(|| self.plan_sort(work.batch, list.scratch)) {
                // Without the memory for a sort, a gather is only slower.
                Some(Err(_)) if !writes => None,
                sort => sort.transpose()?,
            };
        work.batch = sort.map_or(work.batch, |sort| sort.batch);
        // SAFETY: the caller's promise, and each kernel gets its own structure.
        unsafe {
            let step = |sort: sys::nvm_sort_params, step| {
                let sorter = self.sort.as_ref().expect("it is loaded");
                sorter.enqueue(stream, grid(sort.threads), &sys::nvm_sort_params { step, ..sort })
            };
            let steps = (sys::NVM_SORT_CLEAR..=sys::NVM_SORT_SCATTER)
                .filter(|&it| writes || it != sys::NVM_SORT_CLAIM);
            for number in steps {
                list.launches.extend(sort.map(|sort| step(sort, number)).transpose()?);
            }
            if plan.has_in_place_kernel(sort.is_some()) {
                let in_place = self.in_place.as_ref().expect("it is loaded");
                let params = self.plan_in_place(&work.batch, work.rows)?;
                list.launches.push(in_place.enqueue(stream, grid(params.threads), &params)?);
            }
            if let Some(commands) = commands {
                commands.launch(&work, &mut list.scratch.slots, stream, list.launches)?;
            }
            let repeats = sort.filter(|_| !writes).map(|sort| step(sort, sys::NVM_SORT_REPEAT));
            list.launches.extend(repeats.transpose()?);
        }
        Ok(())
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_ranges(
        &self,
        work: &Work,
        ranges: &Ranges,
        commands: &Commands,
        list: &mut LaunchList,
    ) -> Result<()> {
        let (mut work, mut layout, segment) =
            (*work, Layout::default(), u64::from(sys::NVM_RANGE_SEGMENT));
        let room = Length::product("the batch", &[work.batch.count, 2])
            .map(|it| 1 << (it.0 - 1).ilog2())?;
        let (checked, sums) = (
            layout.array::<sys::nvm_range>(room)?,
            layout.array::<sys::nvm_range_sums>(room / segment + 2)?,
        );
        let start = scratch::reserve(&mut list.scratch.plan, &self.device, &layout)?;
        (work.batch.ranges, work.batch.range_sums) = (start + checked.offset, start + sums.offset);
        let ((alignment, slot_bytes), segments) =
            (commands.units(work.rows), work.batch.count.div_ceil(segment));
        let first = sys::nvm_ranges_params {
            batch: work.batch,
            lengths: integers(Some(ranges.lengths)),
            places: integers(ranges.places),
            capacity: ranges.capacity,
            drive_bytes: work.rows.row_bytes,
            slot_bytes,
            alignment,
            sums_segments: 0,
            threads: self.threads(32 * segments),
        };
        let second = (segments > 1).then_some(sys::nvm_ranges_params {
            sums_segments: 1,
            threads: 32,
            ..first
        });
        let kernel = self.ranges.as_ref().expect("it is loaded");
        // SAFETY: the caller's promise, and the kernel gets its own structure.
        unsafe {
            for params in [first].into_iter().chain(second) {
                list.launches.push(kernel.enqueue(list.stream, grid(params.threads), &params)?);
            }
            commands.launch(&work, &mut list.scratch.slots, list.stream, list.launches)
        }
    }
}
