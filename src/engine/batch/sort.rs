//! The memory and the steps of a batch's sort. `sort.cu` describes them.

use std::sync::Arc;

use super::{
    plan::Plan,
    scratch::{self, Scratch},
    sys,
    work::Operation,
};
use crate::{
    Result,
    cuda::{Device, Program},
    nvme::{dma::Layout, spec::PAGE},
};

/// The kernel that sorts a batch.
pub const SORT: Program =
    crate::program!(nvm_gather_sort, "", "sort.cu", ["indices.cuh", "kernel.h"]);

/// A larger batch is sorted in parts, which bounds the sort's memory at 168 MiB.
pub const MOST_SORTED: u64 = 1 << 22;
/// Consecutive rows make a run within an aligned window of this size. Every piece has room for that.
pub const RUN_BYTES: u64 = PAGE;
const MOST_BUCKETS: u64 = 1 << 20;

/// Gives `batch` its order, in memory from `scratch`. The drive has blocks of `block_bytes`.
pub fn plan(
    device: &Arc<dyn Device>,
    mut batch: sys::nvm_gather_batch,
    plan: &Plan,
    block_bytes: u64,
    scratch: &mut Scratch,
) -> Result<sys::nvm_sort_params> {
    let room = batch.count.next_power_of_two();
    let buckets = room.clamp(sys::NVM_SORT_SEGMENT.into(), MOST_BUCKETS);
    let half = buckets / u64::from(sys::NVM_SORT_SEGMENT);
    let finds_runs = plan.operation == Operation::Read
        && plan.may_miss()
        && batch.stride == batch.row_bytes
        && (1..=RUN_BYTES / 2).contains(&batch.row_bytes);
    let mut layout = Layout::default();
    let mut array = |items: u64| layout.array::<u32>(items).map(|span| span.offset);
    let (owners, sizes, segments) = (array(2 * room)?, array(2 * buckets)?, array(2 * half + 1)?);
    let (keys, ranks, order, refused) = (array(room)?, array(room)?, array(room)?, array(1)?);
    let mut optional = |is_needed: bool, items| is_needed.then(|| array(items)).transpose();
    let run_rows = optional(finds_runs, room + 1)?;
    let blocks = optional(plan.groups_blocks(), 2 * room)?;
    let leaders = optional(plan.groups_blocks(), room)?;
    let members = optional(plan.groups_blocks(), room)?;
    let start = scratch::reserve(&mut scratch.plan, device, &layout)?;
    let address = |offset: Option<u64>| offset.map_or(0, |offset| start + offset);
    batch.order = start + order;
    batch.split = start + segments + 4 * half;
    batch.end = start + segments + 8 * half;
    batch.run_rows = address(run_rows);
    let row_bits = u64::BITS - batch.rows.leading_zeros();
    Ok(sys::nvm_sort_params {
        batch,
        owners: start + owners,
        sizes: start + sizes,
        segments: start + segments,
        keys: start + keys,
        ranks: start + ranks,
        refused: start + refused,
        blocks: address(blocks),
        leaders: address(leaders),
        members: address(members),
        block_shift: block_bytes.ilog2(),
        run_shift: RUN_BYTES.ilog2(),
        owner_bits: room.ilog2() + 1,
        buckets: buckets as u32,
        row_shift: row_bits.saturating_sub(buckets.ilog2()),
        step: sys::NVM_SORT_CLEAR,
        threads: device.info().threads_for(batch.count).into(),
    })
}

/// The steps that come before the rows are moved.
pub fn steps(plan: &Plan) -> impl Iterator<Item = sys::nvm_sort_step> {
    (sys::NVM_SORT_CLEAR..=sys::NVM_SORT_SCATTER).filter(|&step| match step {
        sys::NVM_SORT_CLAIM => plan.operation == Operation::Write,
        sys::NVM_SORT_RANK => plan.groups_blocks(),
        _ => true,
    })
}
