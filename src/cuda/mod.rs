//! GPUs: the device trait, its implementation over CUDA's driver API, GPU memory, and compilation.
//! The driver is loaded when it is first wanted, so a program starts on a machine that has none.

mod cache;
mod context;
mod device;
mod event;
mod function;
mod gpu;
mod graph;
mod growing;
mod kernel;
mod locate;
mod memory;
mod nvrtc;
mod program;
mod registration;

pub use device::{Device, DeviceInfo, Function, Grid, Launch, Shared, Stream, Watch};
pub use gpu::{CudaDevice, count};
pub use growing::Growing;
pub use kernel::{Kernel, preload};
pub use locate::search_packages;
pub use memory::{DeviceMemory, PinnedMemory};
pub use nvrtc::{Compiled, Nvrtc};
#[cfg(not(feature = "internals"))]
pub(crate) use program::program;
pub use program::{Program, headers};
