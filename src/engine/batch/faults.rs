//! From the fault records of batches to their tables' errors.
//!
//! Each batch has a record of its own, so one that succeeds is done with as soon as its kernels have
//! ended. Only the queues can say why a command failed, and only once all their kernels have ended.

use std::{mem, sync::Arc};

use zerocopy::IntoBytes;

use super::{TableState, slot_layout::too_many_rows, sys::nvm_gather_fault};
use crate::{
    Error, ErrorKind, Result,
    cuda::PinnedMemory,
    engine::failure::FailedWrites,
    error,
    file::ListFailures,
    nvme::{
        spec::{Status, io},
        volume::{Ranges, Storage, bad_index},
    },
};

pub const RECORD_BYTES: u64 = size_of::<nvm_gather_fault>() as u64;

/// Whose a batch is, and what a refusal of its integers is to say.
pub struct Owner {
    pub table: Arc<TableState>,
    pub signed: bool,
    pub ranges: Option<Ranges>,
}

pub struct Faults {
    /// The drive's list, if these batches are writes.
    failed_writes: Option<Arc<FailedWrites>>,
    pub of_lists: Arc<ListFailures>,
    /// The tables whose batches have used the queues since those were last idle.
    users: Vec<Arc<TableState>>,
    /// Batches that have ended with a failed command, and wait for the queues' explanation.
    unexplained: Vec<(Arc<TableState>, nvm_gather_fault)>,
}

impl Faults {
    pub fn new(failed_writes: Option<Arc<FailedWrites>>) -> Self {
        Self { failed_writes, of_lists: Arc::default(), users: Vec::new(), unexplained: Vec::new() }
    }

    /// Leaves `error` with `table`, and with its drive if it has cost a write.
    pub fn fail(&self, table: &TableState, error: Error) {
        table.failure.set(error, self.failed_writes.as_deref());
    }

    pub fn add_user(&mut self, table: &Arc<TableState>) {
        self.users.retain(|known| Arc::strong_count(known) > 1 && !Arc::ptr_eq(known, table));
        self.users.push(table.clone());
    }

    /// The tables that have a failure yet to be explained.
    pub fn waiting(&self) -> impl Iterator<Item = &Arc<TableState>> {
        self.unexplained.iter().map(|(table, _)| table)
    }

    /// Reads and clears the record at `offset`, which no kernel may be using.
    pub fn read(
        &mut self,
        records: &PinnedMemory,
        offset: u64,
        Owner { table, signed, ranges }: &Owner,
    ) {
        let mut fault = nvm_gather_fault::default();
        records.read(offset, fault.as_mut_bytes());
        if fault.as_bytes().iter().any(|&byte| byte != 0) {
            records.fill(offset, RECORD_BYTES, 0);
        }
        if fault.failed_commands != 0 {
            self.unexplained.push((table.clone(), fault));
        } else if fault.failed_lists != 0 {
            self.fail(table, self.of_lists.take(records.device_address() + offset));
        } else if let Some(ranges) = ranges.filter(|_| fault.bad_indices != 0) {
            let place = ranges.places.map_or(fault.place.into(), |it| it.value(fault.place));
            let values =
                [ranges.offsets.value(fault.index), ranges.lengths.value(fault.length), place];
            ranges
                .check_one(fault.position, values, table.rows.row_bytes)
                .unwrap_or_else(|error| self.fail(table, error));
        } else if fault.bad_indices != 0 {
            let index = if *signed { (fault.index as i64).into() } else { fault.index.into() };
            self.fail(table, bad_index(index, fault.position, table.count()));
        } else if fault.distinct_rows != 0 {
            self.fail(table, too_many_rows(fault.distinct_rows, fault.slots));
        } else if fault.overlaps != 0 {
            let error =
                error!(Usage, "an acquire began while another call on its table's slots ran");
            self.fail(table, error.with_help("order a graph's replays with the other acquires"));
        }
    }

    /// Gives the result of the queues' launch to the tables that it hit. It returns only an interrupt.
    pub fn settle(&mut self, storage: &Storage, ended: Result<()>) -> Result<()> {
        let (users, unexplained) = (mem::take(&mut self.users), mem::take(&mut self.unexplained));
        let Err(error) = ended else {
            // The launch of an earlier failure has taken the queues' own record.
            unexplained
                .iter()
                .for_each(|(table, fault)| self.fail(table, describe(storage, fault)));
            return Ok(());
        };
        // The queues describe only their first failure, which may be another table's.
        let is_shared = unexplained.windows(2).any(|two| !Arc::ptr_eq(&two[0].0, &two[1].0));
        for (table, fault) in &unexplained {
            let own = (is_shared && fault.nvme_status != 0).then(|| describe(storage, fault));
            self.fail(table, own.unwrap_or_else(|| error.clone()));
        }
        let is_interrupt = error.kind() == ErrorKind::Aborted;
        if unexplained.is_empty() && !is_interrupt {
            users.iter().for_each(|table| self.fail(table, error.clone()));
        }
        if is_interrupt { Err(error) } else { Ok(()) }
    }
}

fn describe(storage: &Storage, fault: &nvm_gather_fault) -> Error {
    let volume = storage.volume().expect("a command has failed, so there is a volume");
    let status = Status::from_field(fault.nvme_status as u16);
    let what = io::describe(
        if fault.is_write == 0 { io::READ } else { io::WRITE },
        fault.lba,
        volume.name(),
    );
    let member = &volume.members()[volume.locate(fault.lba << volume.block_shift()).member];
    let error = Error::new(ErrorKind::Command(status), format!("{what} failed: {status}"));
    member.transport().explain(error)
}
