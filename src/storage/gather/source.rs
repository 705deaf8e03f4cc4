//! Where a gather's reads land: in slots that each is copied from once, or in a cache.

use std::sync::Arc;

use super::sys;
use crate::{
    Result,
    dma::Length,
    gpu::{Buffer, GpuQueues, Grid, Kernel, Launch, Program, StreamHandle},
    storage::array::{ArrayShape, Cache, Claims},
};

/// The kernel that reads every row.
pub const GATHER: Program =
    crate::program!(nvm_gather, "", "kernel.cu", ["indices.cuh", "kernel.h"]);
/// The kernel that has a cache.
pub const CACHED_GATHER: Program =
    crate::program!(nvm_gather_cached, "", "cached.cu", ["indices.cuh", "kernel.h"]);

pub(super) enum Source {
    Slots(Kernel<sys::nvm_gather_params>, Buffer),
    Cached(Kernel<sys::nvm_gather_cached_params>, Box<Cache>),
}

impl Source {
    pub fn slots(queues: &GpuQueues, length: Length) -> Result<Self> {
        let kernel = Kernel::load(&**queues.device(), &GATHER, queues.defines())?;
        Ok(Self::Slots(kernel, queues.buffer(length)?))
    }

    pub fn cached(queues: &GpuQueues, claims: &Arc<Claims>, shape: &ArrayShape) -> Result<Self> {
        let cache = Box::new(Cache::new(queues, claims, shape)?);
        Ok(Self::Cached(Kernel::load(&**queues.device(), &CACHED_GATHER, queues.defines())?, cache))
    }

    pub fn cache(&self) -> Option<&Cache> {
        if let Self::Cached(_, cache) = self { Some(cache) } else { None }
    }

    /// # Safety
    /// As for [`Kernel::enqueue`], and `self` must outlive the launch.
    pub unsafe fn enqueue(
        &self,
        stream: StreamHandle,
        grid: Grid,
        gather: sys::nvm_gather_params,
    ) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller's promise, and each kernel gets its own structure.
        unsafe {
            match self {
                Self::Slots(kernel, slots) => {
                    let params = sys::nvm_gather_params { slots: slots.descriptor(), ..gather };
                    kernel.enqueue(stream, grid, &params)
                }
                Self::Cached(kernel, cache) => {
                    let array = cache.descriptor();
                    kernel.enqueue(stream, grid, &sys::nvm_gather_cached_params { gather, array })
                }
            }
        }
    }
}
