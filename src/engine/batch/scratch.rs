//! Where a batch's launches go, and the memory that it has to itself while it runs.

use std::sync::Arc;

use super::commands::Slots;
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Growing, Launch, Stream},
    nvme::dma::Layout,
};

/// The address of room for `layout` in `memory`.
pub fn reserve(
    memory: &mut Growing<DeviceMemory>,
    device: &Arc<dyn Device>,
    layout: &Layout,
) -> Result<u64> {
    Ok(memory.reserve(layout.length(), |length| DeviceMemory::small(device, length))?.address())
}

/// The memory that one running batch has to itself.
#[derive(Default)]
pub struct Scratch {
    pub slots: Slots,
    /// For a sort, or a plan of ranges.
    pub plan: Growing<DeviceMemory>,
    /// For what a cache has found.
    pub probes: Growing<DeviceMemory>,
}

/// Where a batch's launches go.
pub struct LaunchList<'a> {
    pub stream: Stream,
    pub scratch: &'a mut Scratch,
    /// Gets every launch that was made, even if a later one fails.
    pub launches: &'a mut Vec<Box<dyn Launch>>,
}
