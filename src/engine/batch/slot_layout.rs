//! A cache whose rows are used where they are: its size and its memory, on the host or a GPU.

use std::{any::Any, fmt, sync::Arc};

use super::{TableState, sys};
use crate::{
    Result,
    engine::array::sys::NVM_ARRAY_WAYS,
    error,
    nvme::dma::{Layout, Span},
    units::Bytes,
};

/// Each tensor's array starts at a multiple of this, as those of CUDA's allocator do.
const ALIGNMENT: u64 = 256;
/// The entries of the index and of the history for each slot.
const ENTRIES_PER_SLOT: u64 = 4;
/// Each row of a table of up to this many has an entry to itself.
const LEAST_ENTRIES: u64 = 1 << 16;
/// What a slot takes beside its row.
const OVERHEAD: u64 = size_of::<sys::nvm_slot>() as u64 + ENTRIES_PER_SLOT * (4 + 8);
/// A kernel counts entries in 32 bits.
const MOST_SLOTS: u64 = 1 << 28;

/// The memory of a table's slots, on the host or on one GPU. It stays allocated while any clone lives.
///
/// Each tensor of a row has an array of its own, in which the slots follow each other with no gap.
#[derive(Clone)]
pub struct Slots {
    count: u64,
    start: u64,
    tensors: Vec<Span>,
    _memory: Arc<dyn Any + Send + Sync>,
}

impl Slots {
    /// The number of slots.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// For each tensor of a row, the address of slot 0's. The rows of most tables are one tensor.
    pub fn addresses(&self) -> Vec<u64> {
        self.tensors.iter().map(|array| self.start + array.offset).collect()
    }

    /// For each tensor of a row, the bytes in all slots together.
    pub fn lengths(&self) -> Vec<u64> {
        self.tensors.iter().map(|array| array.length.0).collect()
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slots").field("count", &self.count).finish()
    }
}

pub struct SlotLayout {
    pub count: u64,
    /// Those of the index and of the history, in whole sets.
    pub entries: u64,
    pub parts: Vec<sys::nvm_row_part>,
    tensors: Vec<Span>,
    pub memory: Layout,
}

impl SlotLayout {
    /// Rows take at most the size of the table's cache, and with their records an eighth more.
    pub fn of(table: &TableState) -> Result<Self> {
        let Some(bytes) = table.cache_bytes else {
            return Err(error!(Usage, "the table has no cache, and so no slots")
                .with_help("open it with a cache"));
        };
        let row_bytes = table.row_bytes();
        if bytes < row_bytes {
            let (cache, row) = (Bytes(bytes), Bytes(row_bytes));
            return Err(error!(
                Usage,
                "a cache of {cache} has no slot: a row takes {row_bytes} bytes ({row})"
            ));
        }
        let with_records = bytes.saturating_add(bytes / 8) / row_bytes.saturating_add(OVERHEAD);
        let count = (bytes / row_bytes.max(1)).min(with_records).min(MOST_SLOTS);
        let count = count.min(table.count()).max(1);
        let entries = table.count().clamp(1, LEAST_ENTRIES.max(ENTRIES_PER_SLOT * count));
        let entries = entries.next_multiple_of(NVM_ARRAY_WAYS.into());
        let (mut memory, mut parts, mut tensors) = (Layout::default(), Vec::new(), Vec::new());
        let whole = [vec![row_bytes]];
        for lengths in table.stack.as_ref().map_or(&whole[..], |stack| &stack.tensors) {
            let stride = lengths.iter().sum();
            let array = memory.carve(count, stride, ALIGNMENT)?;
            let mut place = array.offset;
            for &bytes in lengths {
                parts.push(sys::nvm_row_part { bytes, place, stride });
                place += bytes;
            }
            tensors.push(array);
        }
        Ok(Self { count, entries, parts, tensors, memory })
    }

    /// The slots in `memory`, whose first byte is at `start`.
    pub fn slots(&self, start: u64, memory: Arc<dyn Any + Send + Sync>) -> Slots {
        Slots { count: self.count, start, tensors: self.tensors.clone(), _memory: memory }
    }

    /// Among how many slots a call with up to `misses` chooses its victims.
    pub fn window(&self, misses: u64) -> u64 {
        self.count.min((8 * misses).max(sys::NVM_SLOT_WINDOW.into()))
    }
}

/// The error for an acquire of more `distinct` rows than there are `slots`.
pub fn too_many_rows(distinct: u64, slots: u64) -> crate::Error {
    error!(Invalid, "cannot acquire {distinct} distinct rows: the cache has {slots} slots")
        .with_help("acquire fewer at a time, or give the table a larger cache")
}
