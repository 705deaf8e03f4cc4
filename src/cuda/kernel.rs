//! A loaded kernel, with the type of its parameter.

use std::{marker::PhantomData, thread};

use zerocopy::{Immutable, IntoBytes};

use super::{Device, Function, Grid, Launch, Program, Stream, Watch};
use crate::Result;

/// Compiles and loads programs side by side, each with its macros, so that [`Kernel::load`] finds them
/// ready. Errors are ignored here: that call tries again, and reports them.
pub fn preload<'a>(
    device: &dyn Device,
    programs: impl IntoIterator<Item = (&'a Program, &'a [&'a str])>,
) {
    thread::scope(|scope| {
        for (program, defines) in programs {
            if device.is_loaded(program, defines) {
                continue;
            }
            let load = move || drop(device.load(program, defines));
            let _ = thread::Builder::new().name("nvm-compile".into()).spawn_scoped(scope, load);
        }
    });
}

/// A loaded kernel whose parameter is a `P`.
pub struct Kernel<P> {
    pub(super) function: Box<dyn Function>,
    pub(super) params: PhantomData<fn(&P)>,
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
        unsafe { self.function.launch(stream, grid, params.as_bytes(), Watch::End) }
    }

    /// The same, but see [`Watch::Nothing`].
    ///
    /// # Safety
    /// As for [`Function::launch`].
    pub unsafe fn enqueue(
        &self,
        stream: Stream,
        grid: Grid,
        params: &P,
    ) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller's promise.
        unsafe { self.function.launch(stream, grid, params.as_bytes(), Watch::Nothing) }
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
        unsafe { self.function.launch(stream, grid, params.as_bytes(), Watch::Time) }
    }

    /// The most threads that a block of it can have.
    pub fn most_block_threads(&self) -> u32 {
        self.function.most_block_threads()
    }

    /// Registers per thread, on a GPU.
    pub fn registers(&self) -> Option<u32> {
        self.function.registers()
    }
}
