//! Our own kernels, which are embedded as source and compiled when they are first used.

use std::marker::PhantomData;

use zerocopy::{Immutable, IntoBytes};

use super::{Device, Function, Grid, Launch, Stream};
use crate::Result;

macro_rules! headers {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../include/", $name)))),*]
    };
}

/// The device headers, by the names that `#include` uses.
pub const HEADERS: &[(&str, &str)] = headers![
    "nvm/array.cuh",
    "nvm/array_layout.h",
    "nvm/device.cuh",
    "nvm/layout.h",
    "nvm/detail/cache.cuh",
    "nvm/detail/line_io.cuh",
    "nvm/detail/replace.cuh",
    "nvm/detail/span.cuh",
    "nvm/detail/pin.cuh",
    "nvm/detail/command.cuh",
    "nvm/detail/cuda.cuh",
    "nvm/detail/group.cuh",
    "nvm/detail/ordering.cuh",
    "nvm/detail/pattern.cuh",
    "nvm/detail/platform.cuh",
    "nvm/detail/publish.cuh",
    "nvm/detail/queue.cuh",
    "nvm/detail/reap.cuh",
    "nvm/detail/stripe.cuh",
    "nvm/detail/submit.cuh",
    "nvm/detail/wait.cuh",
];

/// A source file with one kernel. The `program!` macro makes one.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The name given to `NVM_KERNEL`.
    pub entry: &'static str,
    /// The source.
    pub source: &'static str,
    /// What it includes besides [`HEADERS`].
    pub headers: &'static [(&'static str, &'static str)],
}

/// Makes a [`Program`] from a kernel's name, and the directory, source and headers that define it.
/// For the CPU simulator to run it, a build script must also compile the source.
#[cfg_attr(feature = "internals", macro_export, doc(hidden))]
macro_rules! program {
    ($entry:ident, $directory:literal, $source:literal, [$($header:literal),*]) => { Program {
            entry: stringify!($entry),
            source: include_str!(concat!($directory, $source)),
            headers: &[$(($header, include_str!(concat!($directory, $header)))),*],
            }
    };
}

#[cfg(not(feature = "internals"))]
pub(crate) use program;

/// A loaded kernel whose parameter is a `P`.
pub struct Kernel<P> {
    function: Box<dyn Function>,
    params: PhantomData<fn(&P)>,
}

impl<P: IntoBytes + Immutable> Kernel<P> {
    /// Compiles and loads `program`.
    pub fn load(device: &dyn Device, program: &Program, defines: &[&str]) -> Result<Self> {
        Ok(Self { function: device.load(program, defines)?, params: PhantomData })
    }

    /// Puts it on `stream`.
    ///
    /// # Safety
    /// As for [`Function::launch`].
    pub unsafe fn launch(&self, stream: Stream, grid: Grid, params: &P) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller's promise.
        unsafe { self.function.launch(stream, grid, params.as_bytes(), false) }
    }

    /// The same, and the launch is timed.
    ///
    /// # Safety
    /// As for [`Function::launch`].
    pub unsafe fn launch_timed(
        &self,
        stream: Stream,
        grid: Grid,
        params: &P,
    ) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller's promise.
        unsafe { self.function.launch(stream, grid, params.as_bytes(), true) }
    }

    /// Registers per thread, on a GPU.
    pub fn registers(&self) -> Option<u32> {
        self.function.registers()
    }
}
