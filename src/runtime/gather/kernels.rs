//! The launches of one gather: a sort if the batch is large, the rows in place, and the others.

use std::sync::Arc;

use super::{
    reader::{Reader, Slots},
    sys,
};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Launch, Program, Stream},
    dma::{Layout, Length},
    volume::{Rows, Selection},
};

/// The kernel that reads pinned rows.
pub const IN_PLACE: Program =
    crate::program!(nvm_gather_in_place, "", "in_place.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that sorts a batch.
pub const SORT: Program =
    crate::program!(nvm_gather_sort, "", "sort.cu", ["indices.cuh", "kernel.h"]);

/// A smaller batch takes less time than the sort's launches.
const LEAST_SORTED: u64 = 8192;
/// A larger one is sorted in parts, which bounds the sort's memory at 88 MiB.
const MOST_SORTED: u64 = 1 << 22;
const MOST_BUCKETS: u64 = 1 << 20;

/// The memory that one running gather has to itself.
#[derive(Default)]
pub struct Scratch {
    pub slots: Slots,
    /// Each is at least twice the one before. Those stay, since freeing would wait for the GPU.
    sorts: Vec<DeviceMemory>,
}

/// A batch that is read from nowhere yet.
pub fn batch_of(
    &Selection { rows, indices, out, out_stride }: &Selection,
) -> sys::nvm_gather_batch {
    let padding = indices.and_then(|indices| indices.padding);
    sys::nvm_gather_batch {
        offset: rows.offset,
        row_bytes: rows.row_bytes,
        rows: rows.count,
        indices: indices.map_or(0, |indices| indices.address),
        index_stride: indices.map_or(0, |indices| indices.stride as u64),
        index_bytes: indices.map_or(0, |indices| indices.bytes),
        index_signed: indices.is_some_and(|indices| indices.signed).into(),
        count: indices.map_or(1, |indices| indices.count),
        has_padding: padding.is_some().into(),
        padding: padding.unwrap_or(0) as u64,
        out,
        out_stride,
        ..Default::default()
    }
}

pub struct Kernels {
    device: Arc<dyn Device>,
    in_place: Kernel<sys::nvm_gather_in_place_params>,
    sort: Kernel<sys::nvm_sort_params>,
}

impl Kernels {
    pub fn load(device: &Arc<dyn Device>) -> Result<Self> {
        let (in_place, sort) =
            (Kernel::load(&**device, &IN_PLACE, &[])?, Kernel::load(&**device, &SORT, &[])?);
        Ok(Self { device: device.clone(), in_place, sort })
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
        let spans = [2 * room, 2 * buckets, 2 * half + 1, room, room, room]
            .map(|items| layout.array::<u32>(items));
        if scratch.sorts.last().is_none_or(|last| last.length().0 < layout.length().0) {
            scratch.sorts.push(DeviceMemory::small(&self.device, layout.length())?);
        }
        let start = scratch.sorts[scratch.sorts.len() - 1].address();
        let [owners, sizes, segments, keys, ranks, order] =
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
    ) -> Result<sys::nvm_gather_in_place_params> {
        let rows = Rows { offset: batch.offset, row_bytes: batch.row_bytes, count: batch.rows };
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

    /// Puts a gather on `stream`, and adds its launches to `launches` even if it then fails. Without a
    /// reader, all of the table must be pinned.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device. Until the launches have ended, all that `batch`
    /// names must stay allocated, and no other gather may use `scratch`.
    pub unsafe fn launch(
        &self,
        whole: &sys::nvm_gather_batch,
        reader: Option<&Reader>,
        scratch: &mut Scratch,
        stream: Stream,
        launches: &mut Vec<Box<dyn Launch>>,
    ) -> Result<()> {
        let grid = |threads: u64| Grid::covering(threads as u32);
        let has_cache = reader.is_some_and(|reader| reader.cache().is_some());
        for first in (0..whole.count).step_by(MOST_SORTED as usize) {
            let batch = sys::nvm_gather_batch {
                indices: whole.indices.wrapping_add(first.wrapping_mul(whole.index_stride)),
                count: MOST_SORTED.min(whole.count - first),
                first_position: first,
                out: whole.out + first * whole.out_stride,
                ..*whole
            };
            // Without the memory for a sort, the gather is only slower.
            let is_worth = batch.count >= LEAST_SORTED && !has_cache;
            let sort = is_worth.then(|| self.plan_sort(batch, scratch).ok()).flatten();
            let batch = sort.map_or(batch, |sort| sort.batch);
            // SAFETY: the caller's promise, and each kernel gets its own structure.
            unsafe {
                let step = |sort: sys::nvm_sort_params, step| {
                    self.sort.enqueue(
                        stream,
                        grid(sort.threads),
                        &sys::nvm_sort_params { step, ..sort },
                    )
                };
                if let Some(sort) = sort {
                    for number in sys::NVM_SORT_CLEAR..=sys::NVM_SORT_SCATTER {
                        launches.push(step(sort, number)?);
                    }
                }
                if reader.is_none() || sort.is_some() && batch.file != 0 {
                    let params = self.plan_in_place(&batch)?;
                    launches.push(self.in_place.enqueue(stream, grid(params.threads), &params)?);
                }
                if let Some(reader) = reader {
                    reader.launch(&batch, &mut scratch.slots, stream, launches)?;
                }
                launches.extend(sort.map(|sort| step(sort, sys::NVM_SORT_REPEAT)).transpose()?);
            }
        }
        Ok(())
    }
}
