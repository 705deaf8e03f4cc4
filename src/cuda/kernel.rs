//! A loaded kernel, with the type of its parameter.

use std::marker::PhantomData;

use zerocopy::{Immutable, IntoBytes};

use super::{Device, Function, Grid, Launch, Program, Stream, Watch};
use crate::Result;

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

    /// Registers per thread, on a GPU.
    pub fn registers(&self) -> Option<u32> {
        self.function.registers()
    }
}
