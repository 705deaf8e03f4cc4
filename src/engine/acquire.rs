//! Acquires and prefetches: giving a table's rows slots, in which they are used where they are.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use parking_lot::Mutex;

use super::{
    array::ArrayCounts,
    batch::{HostSlots, Key, Operation, SlotLayout, Slots, TableState},
    memory::{Gpu, Output},
    open_drive::{OpenDrive, Read},
};
use crate::{
    Result, error,
    file::Access,
    nvme::volume::{Indices, Selection, Wanted, bad_index},
    wait,
};

/// The most indices in one call. A kernel counts them in 32 bits, and each takes 60 bytes meanwhile.
const MOST_INDICES: u64 = 1 << 26;

/// The row that each of `indices` names, or none for the padding index.
///
/// # Safety
/// The indices must be readable host memory.
unsafe fn rows_of(indices: &Indices, count: u64) -> Result<Vec<Option<u64>>> {
    let row = |position| {
        // SAFETY: the caller's promise.
        let index = unsafe { indices.load(position) };
        if indices.padding.is_some_and(|padding| padding as u64 == index as u64) {
            return Ok(None);
        }
        let row = u64::try_from(index).ok().filter(|&row| row < count);
        row.map(Some).ok_or_else(|| bad_index(index, position, count))
    };
    (0..indices.count).map(row).collect()
}

impl OpenDrive {
    /// From now on the table's cache is slots, and its gathers have none.
    fn use_slots(&self, table: &TableState) -> Result<()> {
        if !table.uses_slots.load(SeqCst) {
            SlotLayout::of(table)?;
            table.uses_slots.store(true, SeqCst);
            self.free_row_caches(table)?;
        }
        Ok(())
    }

    fn slot_key(&self, table: &TableState, gpu: &Gpu) -> Key {
        let of_ranges = Key::of(gpu.0.info().context, &self.whole, &self.source);
        of_ranges.with_slots_of(table)
    }

    fn host_slots_of(&self, table: &TableState) -> Result<Arc<Mutex<HostSlots>>> {
        let mut all = wait::lock(&self.host_slots)?;
        if let Some(found) = all.get(&table.id) {
            return Ok(found.clone());
        }
        let made = Arc::new(Mutex::new(HostSlots::new(&self.source.coherence, table)?));
        all.insert(table.id, made.clone());
        Ok(made)
    }

    /// What the slots of `table` in host memory have done.
    pub fn host_slot_counts(&self, table: &TableState) -> Result<ArrayCounts> {
        let own = wait::lock(&self.host_slots)?.get(&table.id).cloned();
        own.map_or(Ok(ArrayCounts::default()), |own| Ok(wait::lock(&own)?.counts))
    }

    /// The slots of `table` on `gpu`, or else in host memory. They are made if need be.
    pub fn slots(&self, table: &TableState, gpu: Option<&Gpu>) -> Result<Slots> {
        self.use_slots(table)?;
        match gpu {
            Some(gpu) => self.runner(&gpu.0, self.slot_key(table, gpu))?.slots(table),
            None => Ok(wait::lock(&*self.host_slots_of(table)?)?.slots()),
        }
    }

    /// Acquires or prefetches the rows that `indices` name, where `out` is. An acquire writes 64 bits there
    /// for each index. On a GPU it returns as `read` does.
    ///
    /// # Safety
    /// As for `read`. The stream of an acquire must live for as long as the output's owner does.
    pub unsafe fn acquire(
        &self,
        table: &Arc<TableState>,
        (operation, indices): (Operation, Indices),
        out: Output,
        check: bool,
    ) -> Result<()> {
        indices.check("indices")?;
        if indices.count > MOST_INDICES {
            return Err(error!(Usage, "{} indices are more than {MOST_INDICES}", indices.count));
        }
        if !out.address.is_multiple_of(8) || out.stride.is_some_and(|stride| stride != 8) {
            return Err(error!(Usage, "slots' numbers need contiguous, aligned 64-bit integers"));
        }
        self.use_slots(table)?;
        table.rows.check(self.storage().bounds())?;
        let (version, bytes) = (self.refresh(table)?, table.rows.range());
        let count = indices.count.min(table.count());
        let access = Access::Rows { table: bytes, count, row_bytes: table.row_bytes() };
        self.source.coherence.before_read(access.bytes())?;
        if let Some((gpu, _)) = &out.gpu {
            let wanted = Wanted::Rows { rows: &table.rows, indices: Some(indices), stride: 8 };
            let selection = Selection { wanted, memory: out.address };
            let key = self.slot_key(table, gpu);
            let read = Read { operation, key, selection, access, version };
            // SAFETY: the caller's promise.
            return unsafe { self.read_on_gpu(table, read, out, check) };
        }
        // SAFETY: the caller's promise.
        let rows = unsafe { rows_of(&indices, table.count()) }?;
        let own = self.host_slots_of(table)?;
        let mut slots = wait::lock(&own)?;
        // SAFETY: the selection's integers are the cache's, and its places are slots that nobody holds.
        let read = |selection: &Selection| unsafe { self.read_on_host(table, selection, &access) };
        if !rows.is_empty() {
            slots.acquire(table, operation, rows.iter().flatten().copied(), read)?;
        }
        for (position, row) in rows.iter().enumerate().filter(|_| operation == Operation::Acquire) {
            let slot = row.map_or(0, |row| slots.slot_of(row));
            // SAFETY: the caller vouches for a place for each index, which is aligned.
            unsafe { (out.address as *mut u64).add(position).write(slot) };
        }
        Ok(())
    }
}
