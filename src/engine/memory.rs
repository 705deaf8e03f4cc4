//! A caller's GPU, and a caller's memory.

use std::{any::Any, fmt, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream};

use crate::{
    Result,
    cuda::{CudaDevice, Device, Stream},
    error,
    nvme::dma::Guard,
};

pub fn device_of(context: &Arc<CudaContext>) -> Result<CudaDevice> {
    // SAFETY: cudarc keeps the context until its last reference is gone, and this is one.
    unsafe { CudaDevice::in_context(context.cu_ctx(), Box::new(context.clone())) }
}

/// A GPU, in one CUDA context.
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<dyn Device>);

impl Gpu {
    /// The GPU with this CUDA index, in its primary context.
    pub fn open(index: u32) -> Result<Self> {
        Ok(Self(Arc::new(CudaDevice::open(index)?)))
    }

    /// The GPU of this thread's context. Without one it is GPU 0, as for CUDA's runtime.
    ///
    /// # Safety
    /// That context must outlive the result, and every drive and set of queues that it is used with.
    pub unsafe fn current() -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self(Arc::new(unsafe { CudaDevice::current() }?)))
    }

    /// The GPU's CUDA index, or `None` for the project's CPU simulator.
    pub fn index(&self) -> Option<u32> {
        self.0.info().index
    }

    pub(crate) fn of(stream: &CudaStream) -> Result<(Self, Stream)> {
        Ok((Self(Arc::new(device_of(stream.context())?)), Stream(stream.cu_stream() as usize)))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.0.info().name).finish()
    }
}

/// The memory that a write or a scatter takes its bytes from.
pub type Input = Output;

/// The memory that a read or a gather fills.
#[derive(Debug)]
pub struct Output {
    pub(crate) address: u64,
    pub(crate) stride: Option<u64>,
    pub(crate) gpu: Option<(Gpu, Stream)>,
    pub(crate) owner: Guard,
}

impl Output {
    /// Host memory, which the CPU fills.
    pub fn host(address: u64) -> Self {
        Self { address, stride: None, gpu: None, owner: Box::new(()) }
    }

    /// Memory of `gpu`, which a kernel on `stream` fills.
    pub fn device(gpu: Gpu, stream: Stream, address: u64) -> Self {
        Self { gpu: Some((gpu, stream)), ..Self::host(address) }
    }

    /// Sets the bytes from each row's place to the next, if that is more than a row.
    #[must_use]
    pub fn stride(self, bytes: u64) -> Self {
        Self { stride: Some(bytes), ..self }
    }

    /// Keeps `owner` until the kernel that fills the memory has ended.
    #[must_use]
    pub fn owned_by(self, owner: impl Any + Send + Sync) -> Self {
        Self { owner: Box::new(owner), ..self }
    }

    /// Waits for the work that is on its stream now, if it has one. `call` is what cannot be captured.
    ///
    /// # Safety
    /// The stream must be live.
    pub(crate) unsafe fn wait_for_stream(&self, call: &str) -> Result<()> {
        let Some((Gpu(device), stream)) = &self.gpu else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe {
            if device.check_stream(*stream)? {
                return Err(error!(Unsupported, "{call} cannot be captured in a CUDA graph"));
            }
            device.mark(*stream)?.wait().map(drop)
        }
    }
}
