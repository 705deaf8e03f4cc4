//! A table's cache on one GPU: its memory, and the launches that go around a gather.

use std::sync::Arc;

use super::{lineup::Lineup, sys};
use crate::{
    Error, Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Program},
    engine::{ArrayCounts, array::sys as array_sys, range_lock::RangeLock, source::Source},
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

pub struct RowCache {
    copier: Kernel<sys::nvm_row_cache_params>,
    kernel: Kernel<sys::nvm_row_cache_params>,
    memory: DeviceMemory,
    counter_shards: Span,
    /// All but what belongs to a batch.
    params: sys::nvm_row_cache_params,
    most_threads: u64,
    lock: RangeLock,
}

impl RowCache {
    pub fn new(source: &Source, device: &Arc<dyn Device>, rows: &Rows, bytes: u64) -> Result<Self> {
        let (range, block) = (rows.range(), source.volume.block_bytes());
        let lock = source.locks.lock(range.start / block..range.end.div_ceil(block), None)?;
        let slot_bytes = rows.row_bytes.max(1).next_multiple_of(16);
        let (set_count, ways) = geometry(bytes, rows.count, slot_bytes);
        let mut layout = Layout::default();
        let shards = array_sys::NVM_ARRAY_COUNTER_SHARDS.into();
        let counter_shards = layout.array::<array_sys::nvm_array_counts>(shards)?;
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
            set_count: set_count as u32,
            ways: ways as u32,
            ..Default::default()
        };
        let copier = Kernel::load(&**device, &ROW_COPY, &[])?;
        let kernel = Kernel::load(&**device, &ROW_CACHE, &[])?;
        let most_threads = device.info().resident_threads.into();
        Ok(Self { copier, kernel, memory, counter_shards, params, most_threads, lock })
    }

    /// An error if the rows may no longer be what the drive holds.
    pub fn check_current(&self) -> Result<()> {
        self.lock.check()
    }

    pub fn counts(&self) -> Result<ArrayCounts> {
        ArrayCounts::download(&self.memory, self.counter_shards)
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
        lineup: &mut Lineup,
        gather: impl FnOnce(sys::nvm_gather_batch, &mut Lineup) -> Result<()>,
    ) -> Result<()> {
        let (room, mut layout) = (batch.count.next_power_of_two(), Layout::default());
        let (probes, served) =
            (layout.array::<sys::nvm_row_probe>(room)?, layout.array::<u8>(room)?);
        let failure_flag = layout.array::<u32>(1)?;
        let start = lineup.scratch.probes.reserve(device, &layout)?;
        batch.failure_flag = start + failure_flag.offset;
        let (probes, served) = (start + probes.offset, start + served.offset);
        let params = sys::nvm_row_cache_params { batch, probes, served, ..self.params };
        let Length(chunks) = Length::product("the batch", &[batch.count, params.slot_bytes / 16])?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(sys::NVM_ROW_PROBE, batch.count, params, lineup)?;
            if batch.row_bytes > 0 {
                self.step(sys::NVM_ROW_COPY, chunks, params, lineup)?;
            }
            self.step(sys::NVM_ROW_CONFIRM, batch.count, params, lineup)?;
            gather(sys::nvm_gather_batch { served, counts: 0, ..batch }, lineup)?;
            self.step(sys::NVM_ROW_ADMIT, batch.count, params, lineup)
        }
    }

    /// Takes out the rows of `batch`, which the drive has been given anew.
    ///
    /// # Safety
    /// As for `around`.
    pub unsafe fn evict(&self, batch: sys::nvm_gather_batch, lineup: &mut Lineup) -> Result<()> {
        let params = sys::nvm_row_cache_params { batch, ..self.params };
        // SAFETY: the caller's promise.
        unsafe { self.step(sys::NVM_ROW_EVICT, batch.count, params, lineup) }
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
        lineup: &mut Lineup,
    ) -> Result<()> {
        let threads = threads.min(self.most_threads).next_multiple_of(32) as u32;
        let params = sys::nvm_row_cache_params { step, threads, ..params };
        let kernel = if step == sys::NVM_ROW_COPY { &self.copier } else { &self.kernel };
        // SAFETY: the caller's promise, and this is the kernel's structure.
        let launch = unsafe { kernel.enqueue(lineup.stream, Grid::covering(threads), &params) };
        launch.map(|launch| lineup.launches.push(launch))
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
