//! What a GPU keeps of each table: the counts of its bytes, and the map of its shards.

use std::sync::{Arc, Weak};

use super::{TableState, sys};
use crate::{
    Result,
    cuda::{Device, DeviceMemory},
    nvme::{dma::Layout, volume::Shard},
};

struct Record {
    table: Weak<()>,
    /// It starts with the counts.
    memory: DeviceMemory,
    /// The addresses of the shards and of their guide, and the guide's shift.
    shards: [u64; 3],
}

/// The memory of a table that has gone serves the next, since freeing would wait for the GPU.
#[derive(Default)]
pub struct TableRecords(Vec<Record>);

/// For each 2^shift of `rows`, the shard that has the first. It has two to four entries a shard.
fn guide(shards: &[Shard], rows: u64) -> (u32, Vec<u32>) {
    let shift = (rows / (2 * shards.len() as u64)).max(1).ilog2();
    let shard_of = |entry: u64| shards.partition_point(|it| it.first_row <= entry << shift) - 1;
    (shift, (0..=((rows - 1) >> shift) + 1).map(|entry| shard_of(entry) as u32).collect())
}

impl TableRecords {
    pub fn counts(&self, table: &TableState) -> Result<sys::nvm_gather_counts> {
        let own = self.0.iter().find(|record| table.is(&record.table));
        own.map_or(Ok(Default::default()), |record| Ok(record.memory.to_vec(0, 1)?[0]))
    }

    /// Gives `batch` the addresses of its table's record, if that has one.
    pub fn describe(
        &mut self,
        device: &Arc<dyn Device>,
        table: &TableState,
        batch: &mut sys::nvm_gather_batch,
    ) -> Result<()> {
        let Some(life) = &table.life else { return Ok(()) };
        let known = self.0.iter().position(|record| table.is(&record.table));
        let place = known.map_or_else(|| self.add(device, table, life), Ok)?;
        batch.counts = self.0[place].memory.address();
        [batch.shards, batch.guide, batch.guide_shift] = self.0[place].shards;
        Ok(())
    }

    fn add(
        &mut self,
        device: &Arc<dyn Device>,
        table: &TableState,
        life: &Arc<()>,
    ) -> Result<usize> {
        let (shift, entries) =
            table.rows.shards().map(|it| guide(it, table.rows.count)).unwrap_or_default();
        let convert = |&Shard { first_row, offset }| sys::nvm_shard { first_row, offset };
        let list: Vec<_> = table.rows.shards().unwrap_or_default().iter().map(convert).collect();
        let mut layout = Layout::default();
        let counts = layout.array::<sys::nvm_gather_counts>(1)?;
        let (list_at, guide_at) = (
            layout.array::<sys::nvm_shard>(list.len() as u64)?,
            layout.array::<u32>(entries.len() as u64)?,
        );
        let suits = |it: &mut Record| {
            it.table.strong_count() == 0 && it.memory.length().0 >= layout.length().0
        };
        let unused = self.0.extract_if(.., suits).next();
        let memory = match unused {
            Some(Record { memory, .. }) => memory.fill(0, counts.length.0, 0).map(|()| memory),
            None => DeviceMemory::small(device, layout.length()),
        }?;
        let mut shards = [0; 3];
        if !list.is_empty() {
            memory.upload(list_at.offset, &list[..])?;
            memory.upload(guide_at.offset, &entries[..])?;
            shards = [
                memory.address() + list_at.offset,
                memory.address() + guide_at.offset,
                shift.into(),
            ];
        }
        self.0.push(Record { table: Arc::downgrade(life), memory, shards });
        Ok(self.0.len() - 1)
    }
}
