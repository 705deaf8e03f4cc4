//! The queues on which a caller's kernels put their commands.

use std::{fmt, sync::Arc};

use cudarc::driver::CudaStream;
use parking_lot::Mutex;

use super::{Buffer, Drive, handle::Handle};
use crate::{
    Result,
    engine::{info::Info, launch::LaunchState, memory::Gpu},
    error,
    nvme::dma::Length,
    queue::{Path, QueueConfig, sys},
    wait,
};

/// Arrays share it with their queues, which they need for their last flush.
pub(super) type SharedState = Arc<Handle<Mutex<LaunchState>>>;

/// The stream that queues belong to: one of cudarc's, or with `()` none.
pub trait OwnStream: Clone {
    fn stream(&self) -> Option<&Arc<CudaStream>> {
        None
    }
}

impl OwnStream for () {}

impl OwnStream for Arc<CudaStream> {
    fn stream(&self) -> Option<&Arc<CudaStream>> {
        Some(self)
    }
}

/// How to make [`Queues`]. The sizes are a plan and no limit: further requests wait for room, and
/// larger ones are split.
#[derive(Clone, Debug, Default)]
pub struct QueueOptions(QueueConfig);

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
        self.0.threads = requests.into();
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
        drive.ensure_open()?;
        self.create_for(drive, &Gpu::of(stream)?.0, stream.clone())
    }

    /// Makes queues on `drive` for kernels on any stream of `gpu`: see [`Queues::begin`].
    pub fn create_raw(&self, drive: &Drive, gpu: &Gpu) -> Result<Queues<()>> {
        self.create_for(drive, gpu, ())
    }

    fn create_for<S>(&self, drive: &Drive, gpu: &Gpu, stream: S) -> Result<Queues<S>> {
        if self.0.threads == 0 || self.0.request_bytes == 0 {
            return Err(error!(Usage, "the number of requests and their size must not be zero"));
        }
        let source = &drive.shared.get()?.source;
        // A kernel may read what it has just written, which only commands put in order. And a path that is
        // named never degrades.
        let is_writable = source.storage().is_writable();
        let may_pin = !is_writable && self.0.path != Some(Path::Direct);
        let equip = |queues| LaunchState::of_source(queues, source, may_pin);
        let queues = Queues::new(source.open_queues(&gpu.0, self.0.clone(), equip)?, stream);
        if is_writable {
            source.add_launches(Arc::downgrade(&queues.state.get()?) as _);
        }
        Ok(queues)
    }
}

impl Drive {
    /// Makes queues for kernels on `stream`, in its context. [`QueueOptions`] has the choices.
    pub fn queues(&self, stream: &Arc<CudaStream>) -> Result<Queues> {
        QueueOptions::new().create(self, stream)
    }
}

/// A drive's queues for the kernels of one stream. The [crate's front page](crate) has an example.
pub struct Queues<S = Arc<CudaStream>> {
    pub(super) state: SharedState,
    pub(super) descriptor: sys::nvm_drive,
    pub(super) stream: S,
    path: Path,
    info: Info,
}

impl<S> Queues<S> {
    pub(super) fn new(state: LaunchState, stream: S) -> Self {
        let queues = &state.queues;
        let (descriptor, path, info) =
            (queues.descriptor(), queues.path(), Info::of(&state.coherence.storage, queues));
        let state = Handle::of_shared(state.share(), "the queues are closed");
        Self { state: Arc::new(state), descriptor, stream, path, info }
    }

    /// How data gets into GPU memory.
    pub fn path(&self) -> Path {
        self.path
    }

    /// The path, why it was chosen, and any warnings.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Ends a launch that has begun, closes the queues' arrays, and gives up their hold on the drive.
    /// Dropping them and their arrays does the same, but can report lost writes only on stderr.
    pub fn close(&self) -> Result<()> {
        self.state.close(|state| state.lock().close())
    }
}

impl<S: OwnStream> Queues<S> {
    /// Allocates `bytes` of zeroed GPU memory that requests on these queues may name.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer<S>> {
        with(&self.state, |state| {
            let memory = state.queues.buffer(Length(bytes as u64))?;
            let buffer = Buffer::new(memory, self.stream.stream().cloned(), self.stream.clone());
            state.adopt(buffer.memory.clone());
            Ok(buffer)
        })
    }
}

/// Runs `work` on the state, once no other thread does.
pub(super) fn with<T>(
    state: &SharedState,
    work: impl FnOnce(&mut LaunchState) -> Result<T>,
) -> Result<T> {
    work(&mut *wait::lock(&*state.get()?)?)
}

impl<S> fmt::Debug for Queues<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").field("path", &self.path).finish_non_exhaustive()
    }
}
