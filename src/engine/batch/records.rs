//! What a GPU keeps of each table: the counts of its bytes, and the map of its shards.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{TableState, sys};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Growing},
    file::Served,
    nvme::{dma::Layout, volume::Shard},
};

#[derive(Default)]
struct Record {
    /// Something that lives for as long as the table does.
    table: Weak<Mutex<Served>>,
    /// The counts, followed by the shards and their index.
    memory: Growing<DeviceMemory>,
    /// The addresses of the shards and of their index, or zeros for a table with no shards.
    shards: u64,
    shard_index: u64,
    shard_index_shift: u32,
}

impl Record {
    fn memory(&self) -> &DeviceMemory {
        self.memory.last().expect("a table's record has memory")
    }

    /// Makes this the record of `table`, with counts of zero.
    fn assign(&mut self, device: &Arc<dyn Device>, table: &TableState) -> Result<()> {
        let shards = table.rows.shards().unwrap_or_default();
        let (shift, index) =
            if shards.is_empty() { (0, Vec::new()) } else { shard_index(shards, table.rows.count) };
        let convert = |&Shard { first_row, offset }| sys::nvm_shard { first_row, offset };
        let shards: Vec<_> = shards.iter().map(convert).collect();
        let mut layout = Layout::default();
        let counts = layout.array::<sys::nvm_gather_counts>(1)?;
        let shards_at = layout.array::<sys::nvm_shard>(shards.len() as u64)?.offset;
        let index_at = layout.array::<u32>(index.len() as u64)?.offset;
        let memory =
            self.memory.reserve(layout.length(), |length| DeviceMemory::small(device, length))?;
        memory.fill(0, counts.length.0, 0)?;
        (self.shards, self.shard_index, self.shard_index_shift) = (0, 0, shift);
        if !shards.is_empty() {
            memory.upload(shards_at, &shards[..])?;
            memory.upload(index_at, &index[..])?;
            (self.shards, self.shard_index) =
                (memory.address() + shards_at, memory.address() + index_at);
        }
        Ok(())
    }
}

/// For each 2^shift of `rows`, the shard that has the first. There are two to four entries a shard.
fn shard_index(shards: &[Shard], rows: u64) -> (u32, Vec<u32>) {
    let shift = (rows / (2 * shards.len() as u64)).max(1).ilog2();
    let shard_of = |entry: u64| shards.partition_point(|it| it.first_row <= entry << shift) - 1;
    (shift, (0..=((rows - 1) >> shift) + 1).map(|entry| shard_of(entry) as u32).collect())
}

/// The record of a table that has gone serves the next, since freeing would wait for the GPU.
#[derive(Default)]
pub struct TableRecords(Vec<Record>);

impl TableRecords {
    fn position(&self, table: &TableState) -> Option<usize> {
        let own = Arc::as_ptr(table.host_counts.as_ref()?);
        self.0.iter().position(|record| record.table.as_ptr() == own)
    }

    pub fn counts(&self, table: &TableState) -> Result<sys::nvm_gather_counts> {
        let Some(place) = self.position(table) else { return Ok(Default::default()) };
        Ok(self.0[place].memory().to_vec(0, 1)?[0])
    }

    /// Gives `batch` the addresses of its table's record, if the table is one that has records.
    pub fn describe(
        &mut self,
        device: &Arc<dyn Device>,
        table: &TableState,
        batch: &mut sys::nvm_gather_batch,
    ) -> Result<()> {
        let Some(life) = &table.host_counts else { return Ok(()) };
        let place = match self.position(table) {
            Some(place) => place,
            None => {
                let unused = self.0.iter().position(|record| record.table.strong_count() == 0);
                let place = unused.unwrap_or(self.0.len());
                self.0.resize_with(self.0.len().max(place + 1), Record::default);
                self.0[place].assign(device, table)?;
                self.0[place].table = Arc::downgrade(life);
                place
            }
        };
        let record = &self.0[place];
        (batch.counts, batch.shards) = (record.memory().address(), record.shards);
        (batch.shard_index, batch.shard_index_shift) =
            (record.shard_index, record.shard_index_shift.into());
        Ok(())
    }
}
