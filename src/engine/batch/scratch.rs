//! Where a batch's launches go, and the memory that it has to itself while it runs.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Growing, Kernel, Launch, PinnedMemory, Stream},
    file::OpenRing,
    nvme::dma::Layout,
    queue::Buffer,
};

/// The address of room for `layout` in `memory`.
pub fn reserve(
    memory: &mut Growing<DeviceMemory>,
    device: &Arc<dyn Device>,
    layout: &Layout,
) -> Result<u64> {
    Ok(memory.reserve(layout.length(), |length| DeviceMemory::small(device, length))?.address())
}

/// The memory into which one running batch's commands read.
#[derive(Default)]
pub struct CommandSlots {
    pub buffers: Growing<Buffer>,
    pub progress: Option<DeviceMemory>,
}

/// A ring of lists, and the GPU's own state of it.
pub struct ListRing {
    // First, so that no thread polls the memory when it is freed.
    pub open: OpenRing,
    pub memory: PinnedMemory,
    pub state: DeviceMemory,
}

/// The memory that one running batch has to itself.
#[derive(Default)]
pub struct Scratch {
    pub slots: CommandSlots,
    pub rings: Growing<ListRing>,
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
    pub launches: Vec<Box<dyn Launch>>,
    /// Gets the launches that move the rows instead, if the batch is timed.
    pub timed: Option<Vec<Box<dyn Launch>>>,
}

impl<'a> LaunchList<'a> {
    pub fn new(stream: Stream, scratch: &'a mut Scratch, is_timed: bool) -> Self {
        Self { stream, scratch, launches: Vec::new(), timed: is_timed.then(Vec::new) }
    }

    /// Puts `kernel` on the stream.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    pub unsafe fn enqueue<P: IntoBytes + Immutable>(
        &mut self,
        kernel: &Kernel<P>,
        grid: Grid,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.launches.push(unsafe { kernel.enqueue(self.stream, grid, params) }?);
        Ok(())
    }

    /// Puts `kernel` on the stream, and times it if the batch is timed.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    pub unsafe fn enqueue_timed<P: IntoBytes + Immutable>(
        &mut self,
        kernel: &Kernel<P>,
        grid: Grid,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(timed) = &mut self.timed else { return self.enqueue(kernel, grid, params) };
            timed.push(kernel.launch_timed(self.stream, grid, params)?);
        }
        Ok(())
    }
}
