//! A table's cache on one GPU: its memory, and the launches that go around a gather.

use std::{ops::Range, sync::Arc};

use super::{
    TableState,
    scratch::{self, LaunchList},
    sys,
};
use crate::{
    Error, Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Program},
    engine::{
        array::{ArrayCounts, sys as array_sys},
        coherence::{CacheKind, Coherence, Registration, Suspend},
    },
    error,
    nvme::{
        dma::{Layout, Length, Span},
        volume::Rows,
    },
    units::Bytes,
};

/// The kernel that copies cached rows.
pub const ROW_COPY: Program =
    crate::program!(nvm_row_copy, "", "row_copy.cu", ["indices.cuh", "kernel.h"]);
/// The kernel of a cache's other steps.
pub const ROW_CACHE: Program =
    crate::program!(nvm_row_cache, "", "row_cache.cu", ["indices.cuh", "kernel.h"]);

const SMALLEST: u64 = 4096;
const WAYS: u64 = array_sys::NVM_ARRAY_WAYS as u64;
/// A kernel counts slots in 32 bits.
const MOST_SLOTS: u64 = 1 << 31;

/// An error if a table cannot have a cache of this size.
pub fn check_cache_size(bytes: u64) -> Result<()> {
    if bytes >= SMALLEST {
        return Ok(());
    }
    Err(error!(Usage, "a cache of {} is too small: the least is {}", Bytes(bytes), Bytes(SMALLEST)))
}

/// The number of sets and of ways. Rows take at most `bytes`, and with their sets an eighth more.
fn geometry(bytes: u64, rows: u64, slot_bytes: u64) -> (u64, u64) {
    let with_sets = slot_bytes.saturating_add(size_of::<sys::nvm_row_set>() as u64 / WAYS);
    let slots = (bytes / slot_bytes).min(bytes.saturating_add(bytes / 8) / with_sets);
    let sets = (slots.min(MOST_SLOTS) / WAYS).min(rows.div_ceil(WAYS)).max(1);
    (sets, slots.min(rows).min(WAYS))
}

/// The cache's memory and its kernel, which the drive's coherence uses too.
struct Sets {
    device: Arc<dyn Device>,
    kernel: Kernel<sys::nvm_row_cache_params>,
    memory: DeviceMemory,
    /// The word that says whether the cache is suspended.
    suspended: Span,
    /// The kernels' parameters, but for those of a batch.
    params: sys::nvm_row_cache_params,
    rows: Rows,
}

impl Sets {
    /// The parameters and the grid of a step that has work for up to `threads`.
    fn plan(
        &self,
        step: sys::nvm_row_cache_step,
        threads: u64,
        params: sys::nvm_row_cache_params,
    ) -> (sys::nvm_row_cache_params, Grid) {
        let threads = self.device.info().threads_for(threads);
        (sys::nvm_row_cache_params { step, threads, ..params }, Grid::covering(threads))
    }
}

impl Suspend for Sets {
    fn suspend(&self) -> Result<()> {
        self.memory.upload(self.suspended.offset, &1u32)
    }

    fn resume(&self, stale: &Range<u64>) -> Result<()> {
        let Range { start: first_row, end: end_row } = self.rows.touching(stale);
        let params = sys::nvm_row_cache_params { first_row, end_row, ..self.params };
        let (params, grid) = self.plan(sys::NVM_ROW_CLEAR, params.set_count.into(), params);
        let (stream, _lease) = self.device.lease_stream()?;
        // SAFETY: this is the kernel's structure, the step uses only our own memory, and it is waited for.
        unsafe { self.kernel.launch(stream, grid, &params) }?.wait()?;
        self.memory.upload(self.suspended.offset, &0u32)
    }
}

pub struct RowCache {
    copier: Kernel<sys::nvm_row_cache_params>,
    sets: Arc<Sets>,
    counter_shards: Span,
    pub registration: Registration,
}

impl RowCache {
    pub fn new(
        coherence: &Arc<Coherence>,
        device: &Arc<dyn Device>,
        table: &TableState,
        bytes: u64,
    ) -> Result<Self> {
        let rows = table.rows.clone();
        let slot_bytes = rows.row_bytes.max(1).next_multiple_of(16);
        let (set_count, ways) = geometry(bytes, rows.count, slot_bytes);
        let mut layout = Layout::default();
        let shards = array_sys::NVM_ARRAY_COUNTER_SHARDS.into();
        let counter_shards = layout.array::<array_sys::nvm_array_counts>(shards)?;
        let suspended = layout.carve(1, 128, 128)?;
        let sets = layout.carve(set_count, size_of::<sys::nvm_row_set>() as u64, 128)?;
        let slots = layout.carve(set_count * ways, slot_bytes, 128)?;
        let memory = DeviceMemory::new(device, layout.length())
            .map_err(|error: Error| error.context("cannot make a table's cache"))?;
        let params = sys::nvm_row_cache_params {
            sets: memory.address() + sets.offset,
            slots: memory.address() + slots.offset,
            slot_bytes,
            reciprocal: u64::MAX / set_count,
            counter_shards: memory.address() + counter_shards.offset,
            suspended: memory.address() + suspended.offset,
            set_count: set_count as u32,
            ways: ways as u32,
            ..Default::default()
        };
        let copier = Kernel::load(&**device, &ROW_COPY, &[])?;
        let kernel = Kernel::load(&**device, &ROW_CACHE, &[])?;
        let sets =
            Arc::new(Sets { device: device.clone(), kernel, memory, suspended, params, rows });
        let kind = CacheKind::Rows {
            table: table.id,
            context: Some(device.info().context),
            control: sets.clone(),
        };
        let registration = coherence.register(&table.rows.range(), kind)?;
        Ok(Self { copier, sets, counter_shards, registration })
    }

    pub fn counts(&self) -> Result<ArrayCounts> {
        ArrayCounts::download(&self.sets.memory, self.counter_shards)
    }

    /// Gives `batch` the rows that are cached. `gather` must read the others, into the batch that it
    /// gets. Those may then be admitted.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `batch`
    /// names must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn around(
        &self,
        device: &Arc<dyn Device>,
        mut batch: sys::nvm_gather_batch,
        list: &mut LaunchList,
        gather: impl FnOnce(sys::nvm_gather_batch, &mut LaunchList) -> Result<()>,
    ) -> Result<()> {
        let (room, mut layout) = (batch.count.next_power_of_two(), Layout::default());
        let (probes, served) =
            (layout.array::<sys::nvm_row_probe>(room)?, layout.array::<u8>(room)?);
        let failure_flag = layout.array::<u32>(1)?;
        let start = scratch::reserve(&mut list.scratch.probes, device, &layout)?;
        batch.failure_flag = start + failure_flag.offset;
        let (probes, served) = (start + probes.offset, start + served.offset);
        let params = sys::nvm_row_cache_params { batch, probes, served, ..self.sets.params };
        let Length(chunks) = Length::product("the batch", &[batch.count, params.slot_bytes / 16])?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(sys::NVM_ROW_PROBE, batch.count, params, list)?;
            if batch.row_bytes > 0 {
                self.step(sys::NVM_ROW_COPY, chunks, params, list)?;
            }
            self.step(sys::NVM_ROW_CONFIRM, batch.count, params, list)?;
            gather(sys::nvm_gather_batch { served, ..batch }, list)?;
            self.step(sys::NVM_ROW_ADMIT, batch.count, params, list)
        }
    }

    /// Takes out the rows of `batch`, which the drive has been given anew.
    ///
    /// # Safety
    /// As for `around`.
    pub unsafe fn evict(&self, batch: sys::nvm_gather_batch, list: &mut LaunchList) -> Result<()> {
        let params = sys::nvm_row_cache_params { batch, ..self.sets.params };
        // SAFETY: the caller's promise.
        unsafe { self.step(sys::NVM_ROW_EVICT, batch.count, params, list) }
    }

    /// Launches a step that has work for up to `threads`.
    ///
    /// # Safety
    /// As for `around`.
    unsafe fn step(
        &self,
        step: sys::nvm_row_cache_step,
        threads: u64,
        params: sys::nvm_row_cache_params,
        list: &mut LaunchList,
    ) -> Result<()> {
        let (params, grid) = self.sets.plan(step, threads, params);
        let kernel = if step == sys::NVM_ROW_COPY { &self.copier } else { &self.sets.kernel };
        // SAFETY: the caller's promise, and this is the kernel's structure.
        unsafe { list.enqueue(kernel, grid, &params) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_keeps_to_its_size_and_holds_a_table_that_fits() {
        for slot_bytes in [16, 48, 128, 512, 5008, 1 << 40] {
            for (bytes, rows) in [(4096, 0), (4096, 3), (32 << 10, 1000), (1 << 30, 1 << 50)] {
                let (sets, ways) = geometry(bytes, rows, slot_bytes);
                assert!(sets * ways * slot_bytes <= bytes);
                assert!(sets * (ways * slot_bytes + 128) <= bytes + bytes / 8 + 128);
            }
        }
        assert_eq!(geometry(1000 * 128, 1000, 128), (125, 8));
        assert_eq!(geometry(u64::MAX, 1001, 16), (126, 8));
        assert_eq!(geometry(32 << 10, 100, 20_000), (1, 1));
    }
}
