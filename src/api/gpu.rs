//! Compiling a program's own kernels, and the types of its items and indices.

use std::sync::Arc;

use cudarc::{
    driver::{CudaContext, CudaModule},
    nvrtc::Ptx,
};

use crate::{Result, engine::memory::device_of, error, nvme::volume::Indices};

/// Compiles CUDA C++ that may `#include <nvm/device.cuh>`, and loads it.
///
/// NVRTC is found in a toolkit or among pip's packages, and the code is cached on disk. A kernel that is
/// `extern "C"` can be found by its name. To use nvcc instead, take the headers' directory from
/// `DEP_NVM_INCLUDE` in your build script.
pub fn compile(context: &Arc<CudaContext>, source: &str) -> Result<Arc<CudaModule>> {
    let image = device_of(context)?.compile(source)?;
    let module = context.load_module(Ptx::from_binary(image));
    module.map_err(|cause| error!(Gpu, "cannot load the compiled code: {cause}"))
}

/// The `count` integers at `address`, one after another.
pub(super) fn integers<I: RowIndex>(address: u64, count: usize) -> Indices {
    let (count, bytes) = (count as u64, size_of::<I>() as u32);
    Indices { address, count, stride: bytes.into(), bytes, signed: I::SIGNED, padding: None }
}

mod sealed {
    pub trait Sealed {}
}

/// A number, of which any bytes are a valid value.
pub trait Item: Copy + sealed::Sealed {}

/// An integer that can name a row.
pub trait RowIndex: Item {
    /// Whether it can be negative.
    const SIGNED: bool;
}

macro_rules! items {
    ($($integer:ty)*; $($float:ty)*) => {
        $(impl sealed::Sealed for $integer {}
        impl Item for $integer {}
        impl RowIndex for $integer {
            const SIGNED: bool = <$integer>::MIN != 0;
        })*
        $(impl sealed::Sealed for $float {}
        impl Item for $float {})*
    };
}
items!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize; f32 f64);
