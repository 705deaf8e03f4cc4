//! One file, mapped, for the tools that check or time reads of it.

use std::fs::File;

use memmap2::{Advice, MmapOptions};

use super::{OpenFile, Segment, mapping::Mapping, open::Extent, probe::last_page_before};
use crate::{Error, Result, error};

/// A read-only mapping of a whole file.
pub struct Mapped {
    mapping: Mapping,
    file: File,
}

impl Mapped {
    /// Maps `file`.
    pub fn new(file: &OpenFile) -> Result<Self> {
        let map = MmapOptions::new().len(file.bytes() as usize).map_raw_read_only(file.file());
        let map = map.map_err(|cause| Error::os("mmap failed", cause))?;
        let file = file.file().try_clone().map_err(|cause| Error::os("dup failed", cause))?;
        Ok(Self { mapping: Mapping::new(map, false)?, file })
    }

    /// Maps `file` for reads at random, which bring no neighbours in. It refuses a file of tmpfs that
    /// has holes, which such reads would allocate.
    pub fn for_random_reads(file: &OpenFile) -> Option<Self> {
        if file.is_in_memory() && file.unwritten_share(0..u64::MAX) > 0.0 {
            return None;
        }
        let mapped = Self::new(file).ok()?;
        mapped.mapping.map.advise(Advice::Random).ok()?;
        Some(mapped)
    }

    /// Fills `to` from `offset`.
    pub fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        let segment = Segment { start: to.as_mut_ptr(), length: to.len() };
        let last_page = last_page_before(self.mapping.map.len() as u64);
        let reaches = |end| Extent::of(&self.file).is_ok_and(|extent| extent.bytes >= end);
        // SAFETY: the segment is `to`.
        let end = unsafe { self.mapping.copy_to_segments(offset, [segment].into_iter()) };
        if self.mapping.confirm_copies(end, last_page, reaches) {
            return Ok(());
        }
        Err(error!(Os, "cannot read byte {offset} on: the file has shrunk, or its disk has failed"))
    }
}
