//! Where a batch's launches go, and the memory that it has to itself while it runs.

use std::sync::Arc;

use super::commands::Slots;
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Launch, Stream},
    nvme::dma::Layout,
};

/// Scratch memory that grows with the batches.
#[derive(Default)]
pub struct Growing {
    /// Each is larger than the one before. Those stay, since freeing would wait for the GPU.
    allocations: Vec<DeviceMemory>,
}

impl Growing {
    /// The address of room for `layout`.
    pub fn reserve(&mut self, device: &Arc<dyn Device>, layout: &Layout) -> Result<u64> {
        if self.allocations.last().is_none_or(|last| last.length().0 < layout.length().0) {
            self.allocations.push(DeviceMemory::small(device, layout.length())?);
        }
        Ok(self.allocations[self.allocations.len() - 1].address())
    }
}

/// The memory that one running batch has to itself.
#[derive(Default)]
pub struct Scratch {
    pub slots: Slots,
    /// For a sort, or a plan of ranges.
    pub plan: Growing,
    /// For what a cache has found.
    pub probes: Growing,
}

/// Where a batch's launches go.
pub struct Lineup<'a> {
    pub stream: Stream,
    pub scratch: &'a mut Scratch,
    /// It gets those that were made, even if a later one fails.
    pub launches: &'a mut Vec<Box<dyn Launch>>,
}
