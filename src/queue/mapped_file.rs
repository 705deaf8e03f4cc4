//! A file that queues read from its drive: its table of extents in the GPU, and the lease on them.
//!
//! Two things keep a read true. The server deletes the queues before Linux changes a leased block, so no
//! read can see another file's bytes. And the file's version shows the changes that leave those blocks
//! alone, such as a truncation or a write that is still in the page cache. The one change that neither
//! shows is the subject of [`SpareBlocks`].

use std::sync::Arc;

use parking_lot::Mutex;

use super::sys;
use crate::{
    Error, Result,
    cuda::{Device, DeviceMemory, Growing},
    error,
    file::{Change, SpareBlocks, Version},
    nvme::{
        dma::{Layout, Length},
        driver::QueueSet,
        transport::shared::SetState,
        volume::{Blocks, ExtentMap, Extents, Volume},
    },
};

const HOLE: u64 = u64::MAX;
const GONE: u64 = u64::MAX - 1;
/// With this many entries of the index for each extent, most lookups need no search.
const INDEX_DENSITY: u64 = 8;

/// What a kernel looks blocks up in: the extents, the index, and its shift.
fn tabulate(extents: &Extents, blocks: u64) -> (Vec<sys::nvm_extent>, Vec<u32>, u32) {
    let (mut table, mut end) = (Vec::new(), 0);
    for (range, what) in extents {
        table.extend((range.start > end).then_some(sys::nvm_extent { first: end, lba: HOLE }));
        let lba = match *what {
            Blocks::At(lba) => lba,
            Blocks::Unwritten(_) => HOLE,
            Blocks::Gone => GONE,
        };
        table.push(sys::nvm_extent { first: range.start, lba });
        end = range.end;
    }
    table.extend([end, u64::MAX].map(|first| sys::nvm_extent { first, lba: HOLE }));
    let shift = (blocks / (INDEX_DENSITY * table.len() as u64)).max(1).ilog2();
    let find = |entry: u64| table.partition_point(|it| it.first <= entry << shift) as u32 - 1;
    let index = (0..(blocks >> shift) + 2).map(find).collect();
    (table, index, shift)
}

/// A volume of files, as queues on their drive see it.
pub struct MappedFile {
    /// The files.
    pub volume: Volume,
    map: Arc<dyn ExtentMap>,
    /// The files' version when their extents were taken.
    version: Version,
    leased: Extents,
    spare_blocks: Mutex<SpareBlocks>,
    tables: Growing<DeviceMemory>,
}

impl MappedFile {
    pub fn new(volume: &Volume, map: Arc<dyn ExtentMap>) -> Self {
        Self {
            volume: volume.clone(),
            map,
            version: Version::default(),
            leased: Extents::new(),
            spare_blocks: Mutex::default(),
            tables: Growing::default(),
        }
    }

    /// The same file, for other queues.
    pub fn again(&self) -> Self {
        Self::new(&self.volume, self.map.clone())
    }

    fn changed(&self, cause: &str) -> Error {
        error!(Invalid, "{} has changed while a kernel read it: {cause}", self.volume.name())
            .with_help("discard that launch's results; the next one maps the file again")
    }

    /// An error if the files or their blocks have changed since `set` was given its lease.
    pub fn check(&self, set: &QueueSet) -> Result<()> {
        if set.state() == SetState::LeaseEnded {
            Err(self.changed("Linux wrote or discarded its blocks on the drive"))
        } else if self.map.version().since(&self.version) != Change::Same {
            Err(self.changed("it was truncated, written, or opened for writing"))
        } else if self.has_new_blocks() {
            Err(self.changed("a direct write has moved it to other blocks"))
        } else {
            Ok(())
        }
    }

    fn has_new_blocks(&self) -> bool {
        let mut spare_blocks = self.spare_blocks.lock();
        if !spare_blocks.have_changed() {
            return false;
        }
        match (self.map.spare_blocks(), self.map.extents()) {
            (Ok(now), Ok(extents)) if extents == self.leased => {
                *spare_blocks = now;
                false
            }
            _ => true,
        }
    }

    /// Leases the files' blocks to `set`, which exists. `None` if they changed meanwhile.
    ///
    /// A block can change hands between the first look and the lease. If the second look finds it still
    /// the file's, any later change comes after the lease.
    pub fn lease(&mut self, set: &QueueSet) -> Result<Option<Extents>> {
        self.version = self.map.settled_version();
        let leased = self.map.extents().and_then(|extents| {
            let ranges = extents.iter().filter_map(|(blocks, what)| match *what {
                Blocks::At(lba) | Blocks::Unwritten(lba) => {
                    Some((lba, lba + blocks.end - blocks.start))
                }
                Blocks::Gone => None,
            });
            set.lease(ranges.collect())?;
            // The first look found no shared block, so a write that needs new ones has them by now.
            *self.spare_blocks.get_mut() = self.map.spare_blocks()?;
            self.leased.clone_from(&extents);
            Ok((self.map.extents()? == extents).then_some(extents))
        });
        match self.check(set) {
            Ok(()) => {
                leased.map_err(|error| error.context(format!("cannot map {}", self.volume.name())))
            }
            Err(_) => Ok(None),
        }
    }

    /// Puts `extents` where kernels find them. No kernel may be using the earlier ones.
    pub fn upload(
        &mut self,
        device: &Arc<dyn Device>,
        extents: &Extents,
    ) -> Result<sys::nvm_extent_table> {
        let ((table, index, shift), mut layout) =
            (tabulate(extents, self.volume.blocks()), Layout::default());
        let table_at = layout.array::<sys::nvm_extent>(table.len() as u64)?.offset;
        let index_at = layout.array::<u32>(index.len() as u64)?.offset;
        let room = Length(layout.length().0.next_power_of_two());
        let memory = self.tables.reserve(room, |room| DeviceMemory::new(device, room))?;
        memory.upload(table_at, &table[..])?;
        memory.upload(index_at, &index[..])?;
        let (extents, index) = (memory.address() + table_at, memory.address() + index_at);
        Ok(sys::nvm_extent_table { extents, index, index_shift: shift.into() })
    }
}
