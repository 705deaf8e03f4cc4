//! The queues on which a caller's kernels put their commands.

use std::{
    fmt,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use cudarc::{
    driver::{CudaContext, CudaModule, CudaStream},
    nvrtc::Ptx,
};
use parking_lot::Mutex;

use super::{Buffer, Drive, Scope};
#[doc(inline)]
pub use crate::gpu::Path;
use crate::{
    Error, Result,
    dma::Length,
    error,
    gpu::{Device, StreamHandle, cuda::CudaDevice},
    storage::{Load, ProcessBound, array::Lender},
};

/// Arrays keep their queues, which they need for their last flush.
pub(super) type SharedLender = Arc<ProcessBound<Mutex<Lender>>>;

fn device_of(context: &Arc<CudaContext>) -> Result<CudaDevice> {
    // SAFETY: cudarc keeps the context until its last reference is gone, and this is one.
    unsafe { CudaDevice::in_context(context.cu_ctx(), Box::new(context.clone())) }
}

/// Compiles CUDA C++ that may `#include <nvm/device.cuh>`, and loads it.
///
/// It finds NVRTC in a toolkit or among pip's packages, and caches the code on disk. A kernel that is
/// `extern "C"` can be found by its name. To use nvcc instead, take the headers' directory from
/// `DEP_NVM_INCLUDE` in your build script.
pub fn compile(context: &Arc<CudaContext>, source: &str) -> Result<Arc<CudaModule>> {
    let image = device_of(context)?.compile(source)?;
    let module = context.load_module(Ptx::from_binary(image));
    module.map_err(|cause| error!(Gpu, "cannot load the compiled code: {cause}"))
}

/// How to make [`Queues`]. The sizes are a plan and no limit: further requests wait for room, and
/// larger ones are split.
#[derive(Clone, Debug, Default)]
pub struct QueueOptions(Load);

impl QueueOptions {
    /// The best path that works, for 16384 requests of 4 KiB.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this path or fails.
    pub fn path(&mut self, path: Path) -> &mut Self {
        self.0.path = Some(path);
        self
    }

    /// How many requests will be in flight at once.
    pub fn requests(&mut self, requests: u32) -> &mut Self {
        self.0.requests = requests.into();
        self
    }

    /// The bytes in a usual request.
    pub fn request_size(&mut self, bytes: u64) -> &mut Self {
        self.0.request_bytes = bytes;
        self
    }

    /// Makes queues on `drive` for kernels on `stream`, and proves their path with one read.
    pub fn create(&self, drive: &Drive, stream: &Arc<CudaStream>) -> Result<Queues> {
        // A forked child must not get as far as CUDA.
        drive.handle().drive()?;
        let device: Arc<dyn Device> = Arc::new(device_of(stream.context())?);
        let launcher = drive.handle().launcher(&device, &self.0)?;
        let path = launcher.queues().path();
        let launcher = Arc::new(ProcessBound::new(Mutex::new(launcher)));
        Ok(Queues { launcher, stream: stream.clone(), path })
    }
}

/// A drive's queues for the kernels of one stream. The [crate's front page](crate) has an example.
pub struct Queues {
    launcher: SharedLender,
    stream: Arc<CudaStream>,
    path: Path,
}

impl Queues {
    /// How data gets into GPU memory.
    pub fn path(&self) -> Path {
        self.path
    }

    /// Allocates `bytes` of zeroed GPU memory that requests on these queues may name.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        let buffer = self.launcher.get()?.lock().queues().buffer(Length(bytes as u64))?;
        Ok(Buffer::new(buffer, self.stream.clone()))
    }

    /// Lends the drive to the kernels that `launch` puts on the stream, and waits for them.
    ///
    /// It is an error if any of their requests failed, whatever the kernels made of that; an error of
    /// `launch` itself comes first. However it ends, even by a panic, the drive then touches no
    /// buffer, and the queues serve the next scope.
    pub fn scope<'env, T, E: From<Error>>(
        &mut self,
        launch: impl for<'scope> FnOnce(&'scope Scope<'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let stream = StreamHandle(self.stream.cu_stream() as usize);
        // SAFETY: we hold the stream, and the device was made in its context.
        let drive = unsafe { self.launcher.get()?.lock().begin(stream) }?;
        let scope = Scope::new(drive, self.launcher.clone());
        // The panic is passed on below, so nobody sees what it left broken.
        let launched = panic::catch_unwind(AssertUnwindSafe(|| launch(&scope)));
        // SAFETY: as above.
        let ended = unsafe { self.launcher.get()?.lock().end(stream, &mut || false) };
        let value = launched.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        ended?;
        Ok(value)
    }

    pub(super) fn lender(&self) -> &SharedLender {
        &self.launcher
    }
}

impl fmt::Debug for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").field("path", &self.path).finish_non_exhaustive()
    }
}
