//! CUDA managed memory, whose pages the driver moves to the GPU as a kernel touches them.

use std::{fmt::Display, sync::Arc};

use nvm_gpu::{
    Error, Result,
    cudarc::driver::{CudaContext, result, sys as cu},
    error,
    internals::cuda::Device,
};

/// What `cuMemPrefetchAsync` calls the host.
const CPU: cu::CUdevice = -1;

fn failed(cause: impl Display) -> Error {
    error!(Gpu, "cannot use managed memory: {cause}")
}

pub struct Managed {
    context: Arc<CudaContext>,
    pub address: u64,
    bytes: usize,
}

impl Managed {
    /// A copy of `data`, in the host's memory to begin with. The CPU simulator has no such thing.
    pub fn new(device: &dyn Device, data: &[u8]) -> Result<Option<Self>> {
        let Some(index) = device.info().index else { return Ok(None) };
        // A GPU that runs out under managed memory can hang.
        if data.len() as u64 > device.free_memory()? / 4 {
            return Err(failed("it would take over a quarter of what is free; lower --size"));
        }
        let context = CudaContext::new(index as usize).map_err(failed)?;
        let attach = cu::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
        // SAFETY: the context is current, and all of the memory is written next.
        let address = unsafe { result::malloc_managed(data.len(), attach) }.map_err(failed)?;
        // SAFETY: the host may address managed memory, and no kernel knows of this yet.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(Some(Self { context, address, bytes: data.len() }))
    }

    /// Takes all of it out of the GPU's memory.
    pub fn evict(&self) -> Result<()> {
        self.context.bind_to_thread().map_err(failed)?;
        // SAFETY: this is the whole allocation, and the stream is the default one.
        unsafe { cu::cuMemPrefetchAsync(self.address, self.bytes, CPU, std::ptr::null_mut()) }
            .result()
            .map_err(failed)?;
        self.context.synchronize().map_err(failed)
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: this is its one release, and every kernel that used it has been waited for.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}
