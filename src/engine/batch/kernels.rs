//! The launches of one batch: its cache's, a sort or a plan of its ranges, the rows in place, and the lists or
//! the commands.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{
    in_place::{self, IN_PLACE},
    plan::Plan,
    row_cache::RowCache,
    scratch::{self, LaunchList},
    slot_cache::SlotCache,
    sort::{self, MOST_SORTED, SORT},
    sys,
    transport::Transport,
    work::{Operation, Work, integers},
};
use crate::{
    Result,
    cuda::{Device, Grid, Kernel, Program},
    engine::{array::ArrayCounts, coherence::Registration},
    nvme::dma::{Layout, Length},
};

/// The kernel that checks and adds up a batch of ranges.
pub const PLAN_RANGES: Program =
    crate::program!(nvm_plan_ranges, "", "ranges.cu", ["indices.cuh", "kernel.h"]);

/// A table's cache on one GPU.
pub enum Cache {
    Rows(RowCache),
    Slots(Box<SlotCache>),
}

impl Cache {
    pub fn registration(&self) -> &Registration {
        match self {
            Self::Rows(cache) => &cache.registration,
            Self::Slots(cache) => &cache.registration,
        }
    }

    pub fn counts(&self) -> Result<ArrayCounts> {
        match self {
            Self::Rows(cache) => cache.counts(),
            Self::Slots(cache) => cache.counts(),
        }
    }
}

/// The kernels that need no transport. Each is compiled when it is first needed.
pub struct Kernels {
    device: Arc<dyn Device>,
    /// The least that the drive reads.
    pub block_bytes: u64,
    in_place: Option<Kernel<sys::nvm_gather_in_place_params>>,
    sort: Option<Kernel<sys::nvm_sort_params>>,
    ranges: Option<Kernel<sys::nvm_ranges_params>>,
}

fn grid(threads: u64) -> Grid {
    Grid::covering(threads as u32)
}

impl Kernels {
    pub fn new(device: &Arc<dyn Device>, block_bytes: u64) -> Self {
        Self { device: device.clone(), block_bytes, in_place: None, sort: None, ranges: None }
    }

    /// The kernels that batches like this one may need, whatever their size.
    pub fn programs_for(plan: &Plan) -> impl Iterator<Item = &'static Program> {
        let needs = [
            (&PLAN_RANGES, plan.is_ranges),
            (&SORT, plan.sorts(u64::MAX)),
            (&IN_PLACE, Plan { is_divided: false, ..*plan }.has_in_place_kernel(true)),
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

    /// Puts a batch on a stream, after `load_for`. It needs a `transport` and a `cache` if its plan does.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work`
    /// names must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn launch(
        &self,
        work: &Work,
        plan: &Plan,
        transport: Option<&Transport>,
        cache: Option<&Cache>,
        list: &mut LaunchList,
    ) -> Result<()> {
        let (whole, transport) = (work.batch, transport.filter(|_| plan.asks_drive()));
        if let Some(transport) = transport.filter(|_| plan.is_ranges) {
            // SAFETY: the caller's promise.
            return unsafe {
                let ranges = |work: Work, list: &mut LaunchList| {
                    self.launch_ranges(work, plan, transport, list)
                };
                match cache {
                    Some(Cache::Slots(cache)) => cache.around(work, list, ranges),
                    _ => ranges(*work, list),
                }
            };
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
                    self.launch_rows(Work { batch, ..*work }, plan, transport, list)
                };
                match cache {
                    Some(Cache::Rows(cache)) if work.operation == Operation::Evict => {
                        cache.evict(batch, list)
                    }
                    Some(Cache::Rows(cache)) => cache.around(&self.device, batch, list, rows),
                    _ => rows(batch, list),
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
        transport: Option<&Transport>,
        list: &mut LaunchList,
    ) -> Result<()> {
        let writes = plan.operation == Operation::Write;
        let plan_sort =
            || sort::plan(&self.device, work.batch, plan, self.block_bytes, list.scratch);
        let sort = match plan.sorts(work.batch.count).then(plan_sort) {
            // Without the memory for a sort, a gather is only slower.
            Some(Err(_)) if !writes => None,
            sort => sort.transpose()?,
        };
        let sort_step = |list: &mut LaunchList, step| {
            let Some(sort) = sort else { return Ok(()) };
            let kernel = self.sort.as_ref().expect("it is loaded");
            // SAFETY: the caller's promise, and this is the kernel's structure.
            unsafe {
                list.enqueue(kernel, grid(sort.threads), &sys::nvm_sort_params { step, ..sort })
            }
        };
        work.batch = sort.map_or(work.batch, |sort| sort.batch);
        sort::steps(plan).try_for_each(|step| sort_step(list, step))?;
        if plan.has_in_place_kernel(sort.is_some()) {
            let kernel = self.in_place.as_ref().expect("it is loaded");
            let params = in_place::plan(self.device.info(), work.batch, work.rows)?;
            // SAFETY: the caller's promise, and this is the kernel's structure.
            unsafe { list.enqueue_timed(kernel, grid(params.threads), &params) }?;
        }
        if let Some(transport) = transport {
            // SAFETY: the caller's promise.
            unsafe { transport.launch(&work, plan, list) }?;
        }
        if writes { Ok(()) } else { sort_step(list, sys::NVM_SORT_REPEAT) }
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_ranges(
        &self,
        mut work: Work,
        plan: &Plan,
        transport: &Transport,
        list: &mut LaunchList,
    ) -> Result<()> {
        let ranges = work.ranges.expect("the batch is of ranges");
        let (mut layout, segment) = (Layout::default(), u64::from(sys::NVM_RANGE_SEGMENT));
        let room = Length::product("the batch", &[work.batch.count, 2])
            .map(|it| 1 << (it.0 - 1).ilog2())?;
        let (checked, sums) = (
            layout.array::<sys::nvm_range>(room)?,
            layout.array::<sys::nvm_range_sums>(room / segment + 2)?,
        );
        let start = scratch::reserve(&mut list.scratch.plan, &self.device, &layout)?;
        (work.batch.ranges, work.batch.range_sums) = (start + checked.offset, start + sums.offset);
        let segments = work.batch.count.div_ceil(segment);
        let first = sys::nvm_ranges_params {
            batch: work.batch,
            lengths: integers(Some(ranges.lengths)),
            places: integers(ranges.places),
            capacity: ranges.capacity,
            drive_bytes: work.rows.row_bytes,
            pieces: transport.pieces_of_ranges(work.rows),
            sums_segments: 0,
            threads: self.device.info().threads_for(32 * segments).into(),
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
                list.enqueue(kernel, grid(params.threads), &params)?;
            }
            transport.launch(&work, plan, list)
        }
    }
}
