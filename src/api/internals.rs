//! What the project's own benchmarks and tests need of the handles, so that they take the same
//! launch path as programs do.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{Array, Buffer, Drive, Queues, queues::with};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Program},
    engine::{array, coherence::Coherence, launch::LaunchState, memory::Gpu},
    file::FileSet,
    nvme::volume::{Storage, Volume},
    queue::{GpuQueues, Outcome, Progress, QueueConfig, sys},
};

#[doc(hidden)]
impl Gpu {
    pub fn from_device(device: Arc<dyn Device>) -> Self {
        Self(device)
    }
}

#[doc(hidden)]
impl Drive {
    pub fn file_sets(&self) -> Vec<Arc<FileSet>> {
        self.shared.get().expect("the drive is open").storage().file_sets().into()
    }
}

#[doc(hidden)]
impl Queues<()> {
    /// Queues with every choice open.
    pub fn open(device: &Arc<dyn Device>, volume: &Volume, config: &QueueConfig) -> Result<Self> {
        let coherence =
            Coherence::new(Arc::new(Storage::of_volume(volume.clone(), config.timeout)), None);
        let equip = |queues| LaunchState::new(queues, coherence.clone(), false, config.has_pread);
        Ok(Self::new(GpuQueues::open_with(device, volume, config, equip)?, ()))
    }

    /// Asks the queues about themselves.
    pub fn inspect<T>(&self, ask: impl FnOnce(&GpuQueues) -> T) -> T {
        with(&self.state, |state| Ok(ask(&state.queues))).expect("the queues are open")
    }

    /// Compiles a kernel for these queues, with further macros.
    pub fn load<P: IntoBytes + Immutable>(
        &self,
        program: &Program,
        defines: &[&str],
    ) -> Result<Kernel<P>> {
        self.inspect(|queues| {
            Kernel::load(&**queues.device(), program, &[queues.defines(), defines].concat())
        })
    }

    pub fn descriptor(&self) -> sys::nvm_drive {
        self.descriptor
    }

    /// One launch of one timed kernel.
    ///
    /// # Safety
    /// `params` must be the structure that the kernel takes, and all that it names must be allocated.
    pub unsafe fn run<P: IntoBytes + Immutable>(
        &self,
        kernel: &Kernel<P>,
        grid: Grid,
        params: &P,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        with(&self.state, |state| {
            let (stream, _lease) = state.queues.device().lease_stream()?;
            // SAFETY: the caller's promise, and the stream is leased until `end` has ended the launch.
            let launch = unsafe {
                state.begin(&[stream], None).map(|()| kernel.launch_timed(stream, grid, params))
            }?;
            state.end(Some(launch), progress)
        })
    }
}

#[doc(hidden)]
impl Buffer<()> {
    pub fn descriptor(&self) -> sys::nvm_buffer {
        self.descriptor
    }

    pub fn with_memory<T>(&self, work: impl FnOnce(&DeviceMemory) -> Result<T>) -> Result<T> {
        work(self.memory.get()?.buffer.memory())
    }
}

#[doc(hidden)]
impl Array {
    pub fn descriptor(&self) -> array::sys::nvm_array {
        self.0.descriptor
    }
}

#[doc(hidden)]
impl From<array::cache::ArrayShape> for super::ArrayOptions {
    fn from(shape: array::cache::ArrayShape) -> Self {
        Self(shape)
    }
}
