//! What stands in for hardware in the tools and tests of nvm-gpu: the CPU simulator (`--gpu=cpu`),
//! the drive `emu-gpu`, and overrides that make a GPU a lesser one. It is no interface.

pub mod emu_gpu;
mod fixed_extents;
mod overrides;
pub mod simulator;
#[rustfmt::skip]
pub mod sys;

use std::sync::Arc;

use nvm_gpu::{
    Result,
    internals::{
        cuda::{CudaDevice, Device},
        system,
        volume::VolumeOptions,
    },
    raw::Gpu,
};

use self::emu_gpu::EmuGpu;
pub use self::{
    fixed_extents::behind_extents,
    simulator::{Graph, Simulator},
};

/// The GPU with this index, under the overrides of `NVM_TEST_GPU_IS`.
pub fn open_gpu(index: u32) -> Result<Arc<dyn Device>> {
    let mut gpu = CudaDevice::open(index)?;
    overrides::apply(&mut gpu.info);
    Ok(Arc::new(gpu))
}

/// One simulator for the whole process, in the place of a GPU of the public API.
pub fn shared_gpu() -> Gpu {
    static GPU: std::sync::LazyLock<Gpu> =
        std::sync::LazyLock::new(|| Gpu::from_device(Simulator::with_threads(1)));
    GPU.clone()
}

/// The usual options for a volume that `device` will use. `emu-gpu` runs there.
pub fn volume_options(device: Option<&Arc<dyn Device>>) -> VolumeOptions {
    let Some(device) = device.cloned() else { return VolumeOptions::default() };
    let mut options = VolumeOptions::default();
    if device.info().is_simulator() {
        options.threads = system::available_cpus() / 2;
    }
    options.emu_gpu = Some(Arc::new(move |config| Ok(Box::new(EmuGpu::new(&device, config)?))));
    options
}
