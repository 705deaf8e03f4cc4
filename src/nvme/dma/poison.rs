//! Proving that a read's data arrived. A command can succeed while an IOMMU or a PCIe switch drops
//! its writes, so its target is filled with poison first.

use super::Memory;
use crate::Result;

/// Random bytes at the place that a read is to fill. No drive holds them by chance.
pub struct Poison {
    offset: u64,
    bytes: Vec<u8>,
}

impl Poison {
    /// Poisons `length` bytes of `memory` at `offset`.
    pub fn new(memory: &dyn Memory, offset: u64, length: u64) -> Result<Self> {
        let mut bytes = vec![0; length as usize];
        fastrand::fill(&mut bytes);
        memory.write(offset, &bytes).map(|()| Self { offset, bytes })
    }

    /// Also poisons memory that the data passes through on its way.
    pub fn copy_to(&self, memory: &dyn Memory, offset: u64) -> Result<()> {
        memory.write(offset, &self.bytes)
    }

    /// What has replaced it in `memory`, or `None` if nothing has.
    pub fn replaced(&self, memory: &dyn Memory) -> Result<Option<Vec<u8>>> {
        let mut found = vec![0; self.bytes.len()];
        memory.read(self.offset, &mut found)?;
        Ok((found != self.bytes).then_some(found))
    }
}
